//! From a graph to launches.

pub mod arena;
pub mod bucket;
pub mod fusion;
pub mod launch;
pub mod low_rank;
pub mod lower;
pub mod memory;
pub mod out_prod;
pub mod program;
pub mod step_data;
pub mod weights;
