//! Qwen2; Qwen3, which adds norms on the query and key heads; and Qwen3 with experts.

use serde_json::json;

use super::common::{self, K, K_NORM, MLP, O, OUTPUT_NORM, PRE_NORMS, Q, Q_NORM, V};
use crate::Result;
use crate::converter::{Converter, Scope};
use crate::rope::Rope;
use crate::vocabulary::Vocabulary;

pub fn qwen2(model: &mut Converter) -> Result<()> {
    convert(model, |block| block.copy(MLP))
}

pub fn qwen3(model: &mut Converter) -> Result<()> {
    model.config.set_defaults(json!({"head_dim": 128}));
    convert(model, |block| block.copy(&[&[Q_NORM, K_NORM], MLP].concat()))
}

pub fn qwen3_moe(model: &mut Converter) -> Result<()> {
    model.config.expect("decoder_sparse_step", &[json!(1)])?;
    model.config.expect("mlp_only_layers", &[json!([])])?;
    let experts = common::expert_keys(model)?;
    if !model.config.flag("norm_topk_prob")? {
        model.set("expert_weights_norm", false);
    }
    convert(model, |block| {
        block.copy(&[Q_NORM, K_NORM])?;
        common::routed_experts(block, experts)
    })
}

fn convert(model: &mut Converter, rest_of_block: impl Fn(&mut Scope) -> Result<()>) -> Result<()> {
    let blocks = common::silu_transformer(model)?;
    // Published models turn the switch on with a first windowed layer that they do not reach.
    if model.config.get("max_window_layers")?.unwrap_or(0) < blocks && model.config.has("sliding_window") {
        model.config.expect("use_sliding_window", &[json!(false)])?;
    }
    Rope::read(&model.config)?.write(model)?;
    for index in 0..blocks {
        let mut block = model.block(index);
        block.copy(&[&[Q, K, V, O], PRE_NORMS].concat())?;
        rest_of_block(&mut block)?;
    }
    model.root().copy(OUTPUT_NORM)?;
    Vocabulary::read(model)?.write(model)
}
