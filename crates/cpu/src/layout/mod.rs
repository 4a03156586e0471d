//! How weights, the KV cache, recurrent states and scratch are laid out in memory.

pub mod kv_cache;
pub mod memory;
pub mod tile;
pub mod weights;
