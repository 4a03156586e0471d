//! NVIDIA's Ampere: `mma.sync` and `cp.async`. Later generations without a file of their own run this way too.

use super::hopper;
use crate::select::target::{Capabilities, Cycles, GemmCosts, Hardware, Isa, MatrixUnit, Target, Tuning};

/// What the smallest of these GPUs give a block.
pub const MIN_SHARED_BYTES: usize = 99 << 10;

pub const CAPABILITIES: Capabilities =
    Capabilities { matrix_unit: MatrixUnit::Mma, async_copy: true, tma: false, pdl: false };

/// No such card has been measured. The costs are those of these kernels on an H200.
pub const TUNING: Tuning = Tuning {
    max_gemm_tokens: 128, // This includes the stage that is being multiplied. 80 KiB measure 2% slower.
    gemv_bytes_in_flight: 56 << 10,
    gemm_costs: GemmCosts {
        k_tile: Cycles { fixed: 230, per_token: 12 },
        multistage_k_tile: Some(Cycles { fixed: 600, per_token: 16 }),
        ..hopper::TUNING.gemm_costs
    },
    ..hopper::TUNING
};

pub fn target(Hardware { architecture, multiprocessors, shared_bytes }: Hardware<'_>) -> Option<Target> {
    let compute_capability: usize = architecture.strip_prefix("sm_")?.parse().ok()?;
    (compute_capability >= 80).then(|| Target {
        architecture: architecture.into(),
        multiprocessors,
        shared_bytes,
        isa: Isa::Ptx,
        capabilities: CAPABILITIES,
        tuning: TUNING,
    })
}
