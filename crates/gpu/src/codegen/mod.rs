//! The only place that writes a kernel's source text. Each language has a folder.

pub mod cuda;
