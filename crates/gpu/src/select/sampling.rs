//! Sizes `sampling/sample.cu`, whose blocks each find the top k of one slice of the logits.

use dacapo_graph::SampleParams;

use super::config::KernelConfig;
use super::selected::Selected;

const THREADS: usize = 256;
const MAX_SLICES: usize = 64;
/// With more tokens, a slice would outgrow the threads' registers.
pub const MAX_VOCABULARY: usize = 32 * MAX_SLICES * THREADS;

pub fn slices(vocabulary: usize) -> usize {
    vocabulary.div_ceil(4 * THREADS).min(MAX_SLICES)
}

pub fn select(vocabulary: usize, rows: usize) -> Selected {
    let (slices, max_candidates) = (slices(vocabulary), SampleParams::MAX_CANDIDATES);
    // A thread holds its part of a slice, and in the last block its part of all slices' candidates.
    let per_thread = vocabulary.div_ceil(slices * THREADS).max((slices * max_candidates).div_ceil(THREADS));
    Selected::new(KernelConfig::Sample { vocabulary, slices, max_candidates }, THREADS)
        .grid([slices, rows, 1])
        .shared_bytes(8 * (THREADS + max_candidates * (1 + per_thread)) + 32)
}
