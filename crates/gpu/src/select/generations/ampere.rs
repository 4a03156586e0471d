//! NVIDIA's Ampere: `mma.sync` and `cp.async`. Later generations without a file of their own run this way too.

use super::hopper;
use crate::select::target::{Capabilities, Hardware, Isa, MatrixUnit, Target, Tuning};

/// What the smallest of these GPUs give a block.
pub const MIN_SHARED_BYTES: usize = 99 << 10;

pub const CAPABILITIES: Capabilities =
    Capabilities { matrix_unit: MatrixUnit::Mma, async_copy: true, tma: false, pdl: false };

/// No such card has been measured, so the costs are an H100's.
pub const TUNING: Tuning = Tuning { max_gemm_tokens: 128, ..hopper::TUNING };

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
