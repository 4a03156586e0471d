//! Sizes `attention/attention_decode.cu`, which splits each token's KV cache over the GPU (split-KV).

use super::desc::AttentionDesc;
use super::shaders;
use crate::select::config::{AttentionKernel, AttentionShape};
use crate::select::selected::Selected;
use crate::select::target::Target;

const WARPS: usize = 8;
pub const THREADS: usize = 32 * WARPS;
const MAX_SPLITS: usize = 32;
/// Every block repeats the prologue for its token, which pays only while most of the GPU is idle.
const MAX_PROLOGUE_TOKENS: usize = 8;

/// The shared memory that a prologue may take, if one pays here.
pub fn prologue_room(desc: &AttentionDesc, target: &Target) -> Option<usize> {
    let pays = desc.tokens <= MAX_PROLOGUE_TOKENS && !desc.deterministic && target.shaders().is_none();
    pays.then(|| target.decode_shared_bytes())
}

pub fn select(desc: &AttentionDesc, has_prologue: bool, target: &Target) -> Selected {
    if target.shaders().is_some() {
        return shaders::decode(desc, target);
    }
    let AttentionShape { kv_heads, group, value_dim, .. } = desc.shape;
    // A lane keeps a quarter of the columns in registers, and one mma has room for eight heads.
    let (columns, heads) = (value_dim.next_multiple_of(64).min(128), group.div_ceil(group.div_ceil(8)));
    let blocks_per_token = kv_heads * group.div_ceil(heads) * value_dim.div_ceil(columns);
    let blocks = desc.tokens * blocks_per_token;
    let splits =
        (target.size.multiprocessors / blocks).clamp(1, if desc.deterministic { 1 } else { MAX_SPLITS });
    let partial_bytes = 4 * heads * (columns + 4);
    // With two blocks on each SM, pages from further ahead would evict each other from L2.
    let pages_ahead = if blocks <= target.size.multiprocessors { 2 } else { 1 };
    desc.on(AttentionKernel::Decode { heads, pages_ahead, has_prologue }, columns, THREADS)
        .grid([splits, blocks_per_token, desc.tokens])
        .shared_bytes(WARPS * partial_bytes + 16)
        .workspace_bytes(if splits > 1 { blocks * splits * partial_bytes } else { 0 })
        .with_pdl_overlap(target)
}
