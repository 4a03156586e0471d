//! Chooses between the attention kernels for decode and for prefill.

pub mod backward;
pub mod decode;
mod desc;
pub mod mla;
pub mod prefill;
mod shaders;
pub mod top_blocks;

use dacapo_graph::Mask;
pub use desc::AttentionDesc;

/// Up to this many tokens, reading the KV cache once for each costs less than leaving most of the GPU idle.
const MAX_DECODE_TOKENS: usize = 16;

/// The decode kernel's split-KV depends on the batch, so deterministic steps take the prefill kernels.
/// In sparse attention no two rows share their keys, so it always takes the decode kernel. Only that kernel has
/// the block mask, and only the others have the bidirectional one.
pub fn takes_decode_kernel(desc: &AttentionDesc) -> bool {
    let is_small = desc.decode || desc.tokens <= MAX_DECODE_TOKENS;
    match desc.shape.mask {
        Mask::Causal | Mask::BySpan => desc.shape.sparse_width > 0 || is_small && !desc.deterministic,
        Mask::Block => true,
        Mask::Bidirectional { .. } => false,
    }
}

/// Whether a mixed step's decoding rows go to the decode kernel, in a launch of their own. Each would otherwise
/// take a whole tile of queries. Only a step with `outputs` for many of them is worth that launch.
pub fn separates_decoding(desc: &AttentionDesc, outputs: usize) -> bool {
    desc.spans.min(outputs) >= MAX_DECODE_TOKENS
        && matches!(desc.shape.mask, Mask::Causal | Mask::BySpan)
        && !desc.deterministic
        && !desc.shape.latent
}
