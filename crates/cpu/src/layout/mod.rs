//! How weights, the KV cache and recurrent states are laid out in memory.

pub mod kv_cache;
pub mod tile;
pub mod weights;
