//! Compiles kernels at run time, and keeps them on disk.

mod compiler;
pub(super) mod disk_cache;
mod progress;

pub use compiler::{Compiled, Compiler, Toolchain, Usage};
pub(super) use progress::Compilation;
pub use progress::watch_compilation;
