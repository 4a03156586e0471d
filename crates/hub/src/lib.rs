//! Downloads models into the Hugging Face cache. Internal to dacapo.
//!
//! The cache is asked first, so a model that is there starts without a word to the network.

mod cache;
mod choice;
mod client;
mod download;
mod error;
mod hub;
mod name;
mod settings;

pub use error::Error;
pub use hub::{Hub, Progress, Stage};
pub use name::{ModelName, Repo};

use error::Result;
