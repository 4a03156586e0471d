//! Gemma 2: norms on both sides of each branch, sliding-window attention in every other block, and soft caps.

use dacapo_graph::{Pairing, Tensor};

use super::gemma;
use crate::Result;
use crate::layers::{self, Heads, rope};
use crate::scope::Scope;

const BLOCKS_OF_27B: usize = 46;

pub fn build(model: Scope<'_>) -> Result<Tensor<'_>> {
    layers::capped_head(model, stack(model, attention)?, Some(30.0))
}

pub fn stack<'g>(
    model: Scope<'g>,
    attention: impl Fn(Scope<'g>, Tensor<'g>) -> Result<Tensor<'g>>,
) -> Result<Tensor<'g>> {
    let mut x = gemma::embed(model)?;
    for block in model.blocks() {
        x = x + block.rms_norm("post_attention_norm", attention(block, block.rms_norm("attn_norm", x)?)?)?;
        x = x + block.rms_norm("post_ffw_norm", gemma::geglu(block, x)?)?;
    }
    Ok(x)
}

fn attention<'g>(block: Scope<'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let (heads, window) = (Heads::read(block)?, layers::window(block, 2, Some(4096))?);
    let (scale, cap) =
        (scale(block, heads, BLOCKS_OF_27B)?, block.keys.switch("attn_logit_softcapping", Some(50.0))?);
    let [q, k, v] = heads.project(block, x)?;
    let rope = rope::global(block, heads.key_dim, Pairing::Halves)?;

    let (q, k) = (q.rope(&rope), k.rope(&rope));
    layers::attention_output(block, k.cache_with(v, window).attend(q, scale, cap))
}

/// The 27B model scales scores by its width over its head count, not by its head size. No key says so, and
/// it is recognised by its number of blocks.
pub fn scale(block: Scope<'_>, heads: Heads, blocks_of_27b: usize) -> Result<f32> {
    let is_27b = block.block_count() == blocks_of_27b;
    let key_dim = if is_27b { (block.width() / heads.queries).max(1) } else { heads.key_dim };
    Heads { key_dim, ..heads }.scale(block)
}
