//! Qwen2: Llama with biases on queries, keys and values, which are applied wherever a file has them.

use dacapo_graph::{Pairing, Tensor};

use super::llama;
use crate::Result;
use crate::scope::Scope;

pub fn build(model: Scope<'_>) -> Result<Tensor<'_>> {
    llama::transformer(model, |block, x| llama::attention(block, x, Pairing::Halves), llama::swiglu)
}
