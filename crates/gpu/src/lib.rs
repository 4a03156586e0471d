//! The GPU back end. Internal to dacapo.
//!
//! ```text
//! Graph ─ fusion ─▶ Fused ─ lower, for a Bucket ─▶ launches ─ arena ─▶ plan ─ driver ─▶ one graph
//! ```
//!
//! Everything up to the plan is plain data that needs no device. Only [`driver`] talks to one.

mod ahead_of_time;
mod arena;
mod backend;
mod bucket;
mod codebooks;
mod draws;
mod driver;
mod executor;
mod fusion;
mod kernel;
mod launch;
mod lone_product;
mod low_rank;
mod lower;
mod memory;
mod out_prod;
mod plan;
mod profile;
mod program;
mod progress;
mod repack;
mod run_ahead;
mod step_data;
mod streaming;
mod target;
mod training;
mod weights;

pub use ahead_of_time::{KernelReport, compile_ahead};
pub use backend::{Gpu, Options};
pub use driver::compiler::Usage;
pub use progress::watch_compilation;
pub use target::Target;
