//! Sizes the shaders in `vulkan/attention`.

use super::desc::AttentionDesc;
use crate::select::config::{AttentionKernel, AttentionShape};
use crate::select::selected::Selected;
use crate::select::target::{Shaders, Target};

/// The most columns, up to 128, that divide a head into equal parts. Heads are multiples of 32.
fn part_of(dim: usize) -> usize {
    [128, 96, 64].into_iter().find(|&part| dim.is_multiple_of(part)).unwrap_or(32)
}

pub fn decode(desc: &AttentionDesc, target: &Target) -> Selected {
    const MAX_THREADS: usize = 512;
    const MAX_HEADS: usize = 4;
    const MAX_SPLITS: usize = 32;
    /// Of shared memory, for its sums and statistics.
    const THREAD_BYTES: usize = 65;
    let AttentionShape { kv_heads, group, key_dim, value_dim, .. } = desc.shape;
    let (columns, heads) = (part_of(value_dim), group.div_ceil(group.div_ceil(MAX_HEADS)));
    // A long query leaves registers for only half of the threads.
    let room = (target.size.shared_bytes / THREAD_BYTES).min(MAX_THREADS >> usize::from(key_dim > 256));
    let threads = room.min(target.max_threads()) / (64 * heads) * (64 * heads);
    let blocks_per_token = kv_heads * group.div_ceil(heads) * (value_dim / columns);
    let blocks = desc.tokens * blocks_per_token;
    let max_splits = if desc.deterministic { 1 } else { MAX_SPLITS };
    let splits = (MAX_THREADS / threads * target.size.multiprocessors / blocks).clamp(1, max_splits);
    desc.on(AttentionKernel::Decode { heads, pages_ahead: 0, has_prologue: false }, columns, threads)
        .grid([splits, blocks_per_token, desc.tokens])
        .workspace_bytes(if splits > 1 { blocks * splits * 4 * heads * (columns + 4) } else { 0 })
}

pub fn prefill(desc: &AttentionDesc, shaders: Shaders, target: &Target) -> Selected {
    const KEYS: usize = 32;
    let AttentionShape { kv_heads, key_dim, value_dim, .. } = desc.shape;
    let (key_step, columns) = (part_of(key_dim), part_of(value_dim));
    // Each row is padded by 16 bytes. A query also has its scores and its weights.
    let shared_bytes = |(queries, keeps_queries): (usize, bool)| {
        let query_bytes = 2 * if keeps_queries { key_dim } else { key_step };
        queries * (query_bytes + 6 * KEYS + 48) + KEYS * (2 * key_step.max(columns) + 16)
    };
    let mut tiles = [(64, true), (32, true), (64, false)].into_iter();
    let tile = tiles.find(|&tile| shared_bytes(tile) <= target.size.shared_bytes).unwrap_or((32, false));
    let ((queries, keeps_queries), (team, [rows, ..])) = (tile, shaders.team());
    desc.on(AttentionKernel::PrefillShader { key_step, keeps_queries }, columns, queries / rows * team)
        .grid([kv_heads * value_dim / columns, desc.max_query_tiles(queries), 1])
        .shared_bytes(shared_bytes(tile))
}
