//! Kernel selection: a descriptor of the work and a [`Target`] go in, and a [`Selected`] kernel comes out.
//!
//! These are pure functions of sizes. They see no graph and no addresses, write no source text, and ask about a
//! device's capabilities and tuning, never about its vendor.

pub mod attention;
pub mod config;
pub mod gemm;
mod generations;
pub mod lora;
pub mod out_prod;
pub mod recurrent;
pub mod rowwise;
pub mod sampling;
mod selected;
mod target;
pub mod tiles;
pub mod training;
pub mod weights;

pub use selected::{Block, Selected};
pub use target::{Arithmetic, Hardware, Isa, MatrixUnit, Shaders, Size, Target};
