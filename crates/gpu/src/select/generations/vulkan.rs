//! Any device behind a Vulkan driver. What its shaders differ in comes from the device itself.

use super::{hopper, rdna};
use crate::select::target::{Hardware, Isa, MicroBatch, Shaders, Size, Target, Tuning};

/// What `rowwise/row_ops.glsl` takes besides a program's scratch.
const RESERVED_SHARED_BYTES: usize = 2 << 10;

/// Fewer tokens starve the experts' GEMMs, as measured with llama.cpp on RDNA 3.5.
const MICRO_BATCH: MicroBatch = MicroBatch::Measured { moe: 2048, dense: &[(usize::MAX, 2048)] };

impl Target {
    pub(crate) fn vulkan(shaders: Shaders, size: Size) -> Self {
        let size = Size { shared_bytes: size.shared_bytes - RESERVED_SHARED_BYTES, ..size };
        let tuning = Tuning { max_gemm_tokens: 128, micro_batch: Some(MICRO_BATCH), ..hopper::TUNING };
        // As on RDNA, a product takes 16 tokens, and there are no asynchronous copies.
        Self::new(Hardware { architecture: "vulkan", size }, Isa::Spirv(shaders), rdna::CAPABILITIES, tuning)
    }
}
