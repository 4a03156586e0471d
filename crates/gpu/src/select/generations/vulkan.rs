//! Any device behind a Vulkan driver. What its shaders differ in comes from the device itself.

use super::hopper;
use crate::select::target::{
    Capabilities, Hardware, Isa, MatrixUnit, MicroBatch, Shaders, Size, Target, Tuning,
};

/// What `rowwise/row_ops.glsl` takes besides a program's scratch.
const RESERVED_SHARED_BYTES: usize = 2 << 10;

const CAPABILITIES: Capabilities = Capabilities {
    matrix_unit: MatrixUnit::Wmma,
    fast_f16_sums: false,
    async_copy: false,
    tma: false,
    pdl: false,
    cooperative_launch: false,
};

/// Fewer tokens starve the experts' GEMMs, as measured with llama.cpp on RDNA 3.5.
const MICRO_BATCH: MicroBatch = MicroBatch::Measured { moe: 2048, dense: &[(usize::MAX, 2048)] };

impl Target {
    pub(crate) fn vulkan(shaders: Shaders, size: Size) -> Self {
        let size = Size { shared_bytes: size.shared_bytes - RESERVED_SHARED_BYTES, ..size };
        let tuning = Tuning { max_gemm_tokens: 128, micro_batch: Some(MICRO_BATCH), ..hopper::TUNING };
        Self::new(Hardware { architecture: "vulkan", size }, Isa::Spirv(shaders), CAPABILITIES, tuning)
    }
}
