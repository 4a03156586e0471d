//! Quantizes GGUF models, and collects importance matrices. Internal to dacapo.
//!
//! A [`Mix`] names a block type for each tensor. A [`Recipe`] holds all such choices for one file, and writes
//! the new one. An [`Imatrix`] tells the search for each block's scales which columns matter most.

mod error;
mod imatrix;
mod mix;
mod recipe;
mod role;
mod search;
mod write;

pub use error::{Error, Result};
pub use imatrix::{Collector, Imatrix};
pub use mix::{Mix, writable_type};
pub use recipe::{Choice, Options, Override, Recipe};
pub use search::encode;
