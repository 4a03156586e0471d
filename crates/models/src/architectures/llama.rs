//! Llama: grouped-query attention (GQA) and a SwiGLU MLP, each behind an RMS norm.

use dacapo_graph::{Pairing, Tensor, Window};

use crate::layers::{self, Heads, rope};
use crate::scope::Scope;
use crate::{Error, Result};

pub fn build(model: Scope<'_>) -> Result<Tensor<'_>> {
    if model.keys.count_or("expert_count", 0)? > 0 {
        return Err(Error::Unsupported(
            "experts in the llama architecture (llama.expert_count), as Mixtral does".into(),
        ));
    }
    // The file's queries and keys are already reordered so that pairs are adjacent.
    transformer(model, |block, x| attention(block, x, Pairing::Adjacent), swiglu)
}

/// The stack that most later models keep.
pub fn transformer<'g>(
    model: Scope<'g>,
    attention: impl Fn(Scope<'g>, Tensor<'g>) -> Result<Tensor<'g>>,
    mlp: impl Fn(Scope<'g>, Tensor<'g>) -> Result<Tensor<'g>>,
) -> Result<Tensor<'g>> {
    let mut x = layers::embed(model)?;
    for block in model.blocks() {
        x = x + attention(block, block.rms_norm("attn_norm", x)?)?;
        x = x + mlp(block, block.rms_norm("ffn_norm", x)?)?;
    }
    layers::head(model, x)
}

pub fn attention<'g>(block: Scope<'g>, x: Tensor<'g>, pairing: Pairing) -> Result<Tensor<'g>> {
    let heads = Heads::read(block)?;
    let [q, k, v] = heads.project(block, x)?;
    let rope = rope::global(block, heads.key_dim, pairing)?;

    let (q, k) = (q.rope(&rope), k.rope(&rope));
    layers::attention_output(block, k.cache_with(v, Window::Full).attend(q, heads.scale(block)?, None))
}

pub fn swiglu<'g>(block: Scope<'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    layers::mlp(block, x, Tensor::silu)
}
