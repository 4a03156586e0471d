//! Sizes the two kernels of flash attention's backward pass: one for dQ, and one for dK and dV.

use super::desc::AttentionDesc;
use crate::select::config::{AttentionKernel, AttentionShape};
use crate::select::selected::Selected;
use crate::select::target::{MatrixUnit, Target};
use crate::select::tiles::K_TILE;

/// The softmax statistics of one query, which the first kernel leaves for the second.
const STATS_BYTES: usize = 16;

pub struct Backward {
    pub dq: Selected,
    pub dkv: Selected,
    pub softmax_stats_bytes: usize,
}

pub fn select(desc: &AttentionDesc, target: &Target) -> Backward {
    let AttentionShape { kv_heads, group, key_dim, value_dim, latent, .. } = desc.shape;
    let padded = [key_dim, value_dim].map(|dim| dim.next_multiple_of(K_TILE));
    // A lane keeps half of the columns in registers, for keys and for values.
    let is_wide = target.capabilities.matrix_unit == MatrixUnit::Wgmma
        && padded.iter().all(|dim| dim.is_multiple_of(128));
    let columns = if is_wide { 128 } else { 64 };
    let query_width = padded[0] + padded[1];
    let kv_width = if latent { padded[0] } else { query_width };
    // Given the widths of a block's own rows and of the streamed ones: how many it takes of each, and their bytes.
    let tile = |own_width: usize, streamed_width: usize| {
        let sized = |(own, streamed): (usize, usize)| {
            (own, streamed, 2 * own * own_width + streamed * (4 * streamed_width + 2 * STATS_BYTES))
        };
        let fits = |&(_, streamed, bytes): &_| {
            streamed <= target.tuning.max_attention_backward_rows && bytes <= target.size.shared_bytes
        };
        // wgmma needs 64 own rows, and on Hopper the third pair fits any head.
        let tiles = [(64, 64), (64, 32), (64, 16), (32, 16)];
        tiles.into_iter().map(sized).find(fits).unwrap_or(sized((16, 16)))
    };
    let select = |kernel, dim: usize, own: usize, tiles| {
        desc.on(kernel, columns, 2 * own).grid([kv_heads * dim.div_ceil(columns), tiles, 1])
    };
    let (own, streamed_rows, bytes) = tile(query_width, kv_width);
    let dq = select(AttentionKernel::BackwardDq { streamed_rows }, key_dim, own, desc.max_query_tiles(own));
    let (dq, (own, streamed_rows, bytes)) = (dq.shared_bytes(bytes), tile(kv_width, query_width));
    let widest = padded[0].max(padded[1]);
    let dkv = select(AttentionKernel::BackwardDkv { streamed_rows }, widest, own, desc.max_tiles(1, own));
    let [tiles @ .., _] = dkv.grid;
    Backward {
        dq,
        dkv: dkv.grid([2 * tiles[0], tiles[1], 1]).shared_bytes(bytes),
        softmax_stats_bytes: STATS_BYTES * desc.tokens * kv_heads * group,
    }
}
