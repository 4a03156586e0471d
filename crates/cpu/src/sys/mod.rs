//! The operating system: what the machine has, threads, and memory mappings.

pub mod host;
pub mod pool;
pub mod region;
