//! Quantization: the weights' block formats, 8-bit activations, and the Q8_0 KV cache.

pub mod activations;
pub mod formats;
pub mod q8_cache;
pub mod repack;
pub mod unpack;
