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
mod driver;
mod executor;
mod fusion;
mod kernel;
mod launch;
mod lower;
mod memory;
mod progress;
mod repack;
mod step_data;
mod target;
mod weights;

pub use ahead_of_time::{KernelReport, compile_ahead, listing};
pub use backend::{Gpu, Options};
pub use progress::watch_compilation;
pub use target::Target;

thread_local!(pub static KNOBS: std::cell::RefCell<Vec<(String, usize)>> = std::cell::RefCell::new(
    std::env::vars().filter_map(|(k, v)| Some((k.strip_prefix("T_")?.into(), v.parse().ok()?))).collect()));

pub(crate) fn tune(name: &str, default: usize) -> usize {
    KNOBS.with_borrow(|knobs| knobs.iter().find(|knob| knob.0 == name).map_or(default, |knob| knob.1))
}
