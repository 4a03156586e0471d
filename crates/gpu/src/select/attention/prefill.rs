//! Chooses and sizes the flash attention kernel for prefill. There is one for each kind of matrix unit.

use super::desc::AttentionDesc;
use super::shaders;
use crate::select::config::{AttentionKernel, AttentionShape};
use crate::select::selected::Selected;
use crate::select::target::{MatrixUnit, Target};

pub fn select(desc: &AttentionDesc, target: &Target) -> Selected {
    if let Some(device) = target.shaders() {
        return shaders::prefill(desc, device, target);
    }
    match target.capabilities.matrix_unit {
        MatrixUnit::Wgmma => wgmma(desc, target).unwrap_or_else(|| mma(desc, target)),
        MatrixUnit::Mma => mma(desc, target),
        MatrixUnit::Wmma => wmma(desc),
    }
}

/// `None` for head sizes that wgmma lacks, or whose pipeline does not fit.
fn wgmma(desc: &AttentionDesc, target: &Target) -> Option<Selected> {
    const BARRIER_BYTES: usize = 256;
    const MAX_STAGES: usize = 4;
    const THREADS: usize = 256;
    /// Two of the shortest splits of `attention/prefill_scheduler.cuh`.
    const MIN_SPLIT_CONTEXT: usize = 1024;
    let AttentionShape { kv_heads, key_dim, value_dim, latent, .. } = desc.shape;
    // Shared memory has panels of 64 columns. Only copies of floats can leave one partly empty.
    let is_plain = [desc.shape.key_type, desc.shape.value_type].iter().all(|stored| stored.block_len() == 1);
    let padded =
        |dim: usize| if is_plain && !latent && value_dim <= 256 { dim.next_multiple_of(64) } else { dim };
    let (key_dim, value_dim) = (padded(key_dim), padded(value_dim));
    if !key_dim.is_multiple_of(64) || ![64, 128, 256, 512].contains(&value_dim) {
        return None;
    }
    let columns = value_dim.min(256);
    let queries = 128 * columns / value_dim;
    let multiprocessors = target.size.multiprocessors;
    let (blocks, workspace_bytes) = if desc.deterministic || desc.context < MIN_SPLIT_CONTEXT {
        ((kv_heads * desc.max_query_tiles(queries)).min(multiprocessors), 0)
    } else {
        (multiprocessors, multiprocessors * THREADS * 4 * (columns / 2 + 4))
    };
    // A lane keeps half of the columns and three quarters of the keys in registers.
    [128, 64, 32].into_iter().filter(|keys| keys * columns <= 128 * 128).find_map(|keys| {
        // Warpgroups that share their queries exchange their scores through two buffers.
        let score_bytes = if columns < value_dim { 2 * THREADS * keys / 2 * 4 } else { 0 };
        let fixed_bytes = BARRIER_BYTES + 2 * queries * key_dim + score_bytes;
        let room = target.size.shared_bytes - fixed_bytes;
        let (key_bytes, value_bytes) = (2 * keys * key_dim, if latent { 0 } else { 2 * keys * value_dim });
        let value_stages = (room / (key_bytes + value_bytes)).min(MAX_STAGES);
        let key_stages = ((room - value_stages * value_bytes) / key_bytes).min(MAX_STAGES);
        // MLA's stages serve as keys and then as values, so each is held for the time of two tiles.
        (value_stages >= 2 + usize::from(latent)).then(|| {
            desc.on(AttentionKernel::PrefillWgmma { keys, key_stages, value_stages }, columns, THREADS)
                .producer_warps(4)
                .grid([blocks, 1, 1])
                .shared_bytes(fixed_bytes + key_stages * key_bytes + value_stages * value_bytes)
                .workspace_bytes(workspace_bytes)
        })
    })
}

fn mma(desc: &AttentionDesc, target: &Target) -> Selected {
    let AttentionShape { kv_heads, key_dim, value_dim, .. } = desc.shape;
    // A lane keeps half of the columns in registers.
    let columns = value_dim.div_ceil(value_dim.div_ceil(256)).next_multiple_of(16);
    // A quarter of a query fits beside them, unless both are long.
    let query_registers = key_dim / 4 + columns / 2 <= 128;
    let query_bytes = if query_registers { 0 } else { 2 * key_dim + 16 };
    let shared_bytes =
        |(warps, keys): (usize, usize)| 16 * warps * query_bytes + 2 * keys * (2 * (key_dim + columns) + 16);
    let mut tiles = [(8, 64), (8, 32), (4, 32), (4, 16)].into_iter();
    let (warps, keys) = tiles.find(|&tile| shared_bytes(tile) <= target.size.shared_bytes).unwrap_or((2, 16));
    let f16_sums = target.capabilities.fast_f16_sums;
    desc.on(AttentionKernel::PrefillMma { keys, query_registers, f16_sums }, columns, 32 * warps)
        .grid([kv_heads * value_dim.div_ceil(columns), desc.max_query_tiles(16 * warps), 1])
        .shared_bytes(shared_bytes((warps, keys)))
}

fn wmma(desc: &AttentionDesc) -> Selected {
    const WARPS: usize = 8;
    let AttentionShape { kv_heads, key_dim, value_dim, .. } = desc.shape;
    // A lane keeps half of the columns and of the keys in registers. With 256 columns some of them spill.
    let column_blocks = value_dim.div_ceil(192);
    let columns = value_dim.div_ceil(column_blocks).next_multiple_of(16);
    let keys = if columns.max(key_dim) <= 128 { 64 } else { 32 };
    desc.on(AttentionKernel::PrefillWmma { keys }, columns, 32 * WARPS)
        .grid([kv_heads * column_blocks, desc.max_query_tiles(16 * WARPS), 1])
        .shared_bytes(2 * keys * (key_dim + 8) + 2 * columns * (keys + 8))
}
