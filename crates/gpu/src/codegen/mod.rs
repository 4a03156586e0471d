//! The only place that writes a kernel's source text. Each language has a folder.

mod constants;
pub mod cuda;
pub mod glsl;
mod includes;
