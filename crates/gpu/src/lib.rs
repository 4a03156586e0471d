//! The GPU back end. Internal to dacapo.
//!
//! ```text
//! Graph ─ fusion ─▶ Fused ─ lower, for a Bucket ─▶ Plan ─ codegen, driver ─▶ Replay: one CUDA graph
//! ```
//!
//! A module may use those listed above it, never those below:
//!
//! | Module | Job |
//! |---|---|
//! | `select` | Turns a descriptor and a device's capabilities into a kernel's typed config |
//! | `plan` | Fuses a graph, lays out its memory, and lowers it to launches that hold those configs |
//! | `codegen` | Writes a kernel's source text |
//! | `driver` | Compiles and loads kernels, and runs calls on CUDA, HIP, Vulkan or the emulator |
//! | `runtime` | Allocates, binds and replays plans for inference and training |
//! | `generation`, `backend`, `ahead_of_time`, `export` | What the other crates call |

mod ahead_of_time;
mod backend;
mod codegen;
mod driver;
mod export;
mod generation;
mod plan;
mod runtime;
mod select;

pub use ahead_of_time::{KernelReport, compile_ahead, compile_tower_ahead};
pub use backend::Gpu;
pub use driver::jit::{Usage, watch_compilation};
pub use export::{ExportedKernel, ExportedLaunch, ExportedStep, ExportedSteps, export_steps};
pub use generation::named_target;
pub use runtime::Options;
pub use select::{Arithmetic, Target};
