//! AMD's RDNA 3, 3.5 and 4: WMMA in waves of 32, and no asynchronous copies.

use super::hopper;
use crate::select::target::{
    Capabilities, Cycles, GemmCosts, Hardware, Isa, MatrixUnit, MicroBatch, Size, Target, Tuning,
};

/// The LDS that one workgroup can address.
const SHARED_BYTES: usize = 64 << 10;

pub(super) const CAPABILITIES: Capabilities = Capabilities {
    matrix_unit: MatrixUnit::Wmma,
    fast_f16_sums: false,
    async_copy: false,
    tma: false,
    pdl: false,
    cooperative_launch: false,
};

/// No such card has been measured. What is not estimated here is an H100's.
const TUNING: Tuning = Tuning {
    max_gemm_tokens: 128,
    // From WMMA's 32 cycles and gfx1151's memory bus.
    gemm_costs: GemmCosts {
        k_tile: Cycles { fixed: 400, per_token: 32 },
        bytes_per_cycle: 2,
        ..hopper::TUNING.gemm_costs
    },
    // With 64, registers spill.
    max_attention_backward_rows: 32,
    micro_batch: None,
    ..hopper::TUNING
};

/// As measured with llama.cpp on gfx1151, where 512 tokens starve the experts' GEMMs.
const RDNA_3_5_MICRO_BATCH: MicroBatch = MicroBatch::Measured { moe: 2048, dense: &[(usize::MAX, 2048)] };

pub fn target(Hardware { architecture, size }: Hardware<'_>) -> Option<Target> {
    // The last character names the chip.
    let (rdna, micro_batch) = match architecture.get(..architecture.len().checked_sub(1)?)? {
        "gfx110" => (3, None),
        "gfx115" => (3, Some(RDNA_3_5_MICRO_BATCH)),
        "gfx120" => (4, None),
        _ => return None,
    };
    let size = Size { multiprocessors: size.multiprocessors, shared_bytes: SHARED_BYTES, ..Size::default() };
    let tuning = Tuning { micro_batch, ..TUNING };
    Some(Target::new(Hardware { architecture, size }, Isa::Amdgcn { rdna }, CAPABILITIES, tuning))
}
