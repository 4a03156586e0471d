//! One file for each architecture. A later one takes from its ancestor what it left unchanged.

mod deepseek2;
mod gemma;
mod gemma2;
mod gemma3;
mod gemma3n;
mod gemma4;
mod llama;
mod qwen2;
mod qwen3;
mod qwen35;
mod qwen35moe;
mod qwen3moe;

use dacapo_graph::Tensor;

use crate::Result;
use crate::scope::Scope;

/// Returns the logits.
type Describe = fn(Scope<'_>) -> Result<Tensor<'_>>;

/// By the value of `general.architecture`.
pub const ALL: &[(&str, Describe)] = &[
    ("deepseek2", deepseek2::build),
    ("gemma", gemma::build),
    ("gemma2", gemma2::build),
    ("gemma3", gemma3::build),
    ("gemma3n", gemma3n::build),
    ("gemma4", gemma4::build),
    ("llama", llama::build),
    ("qwen2", qwen2::build),
    ("qwen3", qwen3::build),
    ("qwen35", qwen35::build),
    ("qwen35moe", qwen35moe::build),
    ("qwen3moe", qwen3moe::build),
];
