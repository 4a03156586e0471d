//! Functions from graph to graph.

mod adapter;
mod gradients;
mod split;

pub use adapter::LowRank;
pub use split::{Offload, Split};
