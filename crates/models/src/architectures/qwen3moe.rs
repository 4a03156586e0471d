//! Qwen3 with a mixture of experts (MoE) for each MLP.

use dacapo_graph::Tensor;

use super::{llama, qwen3};
use crate::Result;
use crate::layers::Routing;
use crate::scope::Scope;

pub fn build(model: Scope<'_>) -> Result<Tensor<'_>> {
    llama::transformer(model, qwen3::attention, experts)
}

pub fn experts<'g>(block: Scope<'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    Routing::softmax(block, Routing::logits(block, x)?)?.mlp(block, x, Tensor::silu)
}
