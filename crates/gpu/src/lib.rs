//! The GPU back end. Internal to dacapo.
//!
//! ```text
//! Graph ─ fusion ─▶ Fused ─ lower, for a Bucket ─▶ launches ─ arena ─▶ plan ─ driver ─▶ one graph
//! ```
//!
//! Everything up to the plan is plain data that needs no device. Only [`driver`] talks to one.

mod ahead_of_time;
mod backend;
mod codegen;
mod driver;
mod plan;
mod runtime;
mod select;

pub use ahead_of_time::{KernelReport, compile_ahead};
pub use backend::{Gpu, Options};
pub use driver::compiler::Usage;
pub use driver::progress::watch_compilation;
pub use select::target::Target;
