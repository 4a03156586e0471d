//! MoE routing on the device. A few tokens each run a GEMV on their own experts. Many tokens are sorted into
//! slots, so that each tile of a grouped GEMM has one expert.

use super::desc::GemmDesc;
use crate::select::config::KernelConfig;
use crate::select::selected::Selected;
use crate::select::target::Target;
use crate::select::tiles::K_TILE;

/// The tokens in a tile of the grouped GEMM, or `None` for the GEMV. It depends on the routing alone, so that
/// all GEMMs behind one router agree.
pub(super) fn grouped_tile(desc: &GemmDesc, target: &Target) -> Option<usize> {
    let (experts, pairs) = (desc.groups(), desc.routed_pairs());
    // While few tokens share an expert, sorting costs more than it saves.
    let is_sparse = 4 * pairs <= experts.max(32) || desc.tokens == 1;
    // A quarter above the mean keeps most experts within one tile.
    let tile = (pairs * 5).div_ceil(experts * 4).next_power_of_two();
    (!is_sparse || desc.deterministic || desc.training)
        .then(|| tile.clamp(target.capabilities.matrix_unit.min_tokens(), 128))
}

/// The most slots that any routing takes, when each expert's tokens are padded to whole tiles.
pub fn max_slots(desc: &GemmDesc, tile: usize) -> usize {
    let (experts, pairs) = (desc.groups(), desc.routed_pairs());
    (pairs + experts.min(pairs) * (tile - 1)) / tile * tile
}

pub fn sort(desc: &GemmDesc, target: &Target) -> Selected {
    let (experts, threads) = (desc.groups(), target.max_threads());
    Selected::new(KernelConfig::MoeSort { experts, top_k: desc.heads }, threads).shared_bytes(8 * experts)
}

pub fn gather(desc: &GemmDesc, slots: usize) -> Selected {
    const WARPS: usize = 8;
    let (columns, top_k, input_heads) = (desc.k_tiles * K_TILE, desc.heads, desc.input_heads);
    Selected::new(KernelConfig::MoeGather { columns, top_k, input_heads }, 32 * WARPS).grid([
        slots.div_ceil(WARPS),
        1,
        1,
    ])
}
