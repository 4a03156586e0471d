//! Source text.

pub mod codebooks;
pub mod kernel;
