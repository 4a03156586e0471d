//! Qwen3.5, dense and with experts: gated delta nets between blocks of gated attention.

use super::common::{self, K, K_NORM, MLP, O, OUTPUT_NORM, Q, Q_NORM, V};
use crate::config::period_of;
use crate::converter::{Converter, Names, Scope};
use crate::rope::Rope;
use crate::vocabulary::Vocabulary;
use crate::weight::Weight;
use crate::{Error, Result};

const NORMS: Names = &[("input_layernorm", "attn_norm"), ("post_attention_layernorm", "post_attention_norm")];

pub fn dense(model: &mut Converter) -> Result<()> {
    convert(model, |block| block.copy(MLP))
}

pub fn with_experts(model: &mut Converter) -> Result<()> {
    let experts = common::expert_keys(model)?;
    model.copy_sizes(&[("shared_expert_intermediate_size", "expert_shared_feed_forward_length")])?;
    convert(model, |block| {
        common::routed_experts(block, experts)?;
        common::shared_expert(block, "mlp.shared_expert")?;
        block.copy_with(&[("mlp.shared_expert_gate", "ffn_gate_inp_shexp")], |gate| Ok(gate.squeeze()))
    })
}

fn convert(model: &mut Converter, feed_forward: impl Fn(&mut Scope) -> Result<()>) -> Result<()> {
    common::silu_transformer(model)?;
    let config = model.config.clone();

    let rope = Rope::read(&config)?;
    rope.write(model)?;
    model.set_size(
        "rope.dimension_count",
        (config.head_size()? as f64 * rope.fraction(&config, 0.25)?) as usize,
    );
    let mut sections: Vec<i32> = rope.parameters.get("mrope_section")?.unwrap_or(vec![11, 11, 10]);
    sections.resize(4, 0);
    model.set("rope.dimension_sections", sections);

    model.copy_sizes(&[
        ("linear_conv_kernel_dim", "ssm.conv_kernel"),
        ("linear_key_head_dim", "ssm.state_size"),
        ("linear_num_key_heads", "ssm.group_count"),
        ("linear_num_value_heads", "ssm.time_step_rank"),
    ])?;
    model.set_size(
        "ssm.inner_size",
        config.size("linear_num_value_heads")? * config.size("linear_value_head_dim")?,
    );
    let recurrent = config.special_blocks(config.size_or("full_attention_interval", 4)?)?;
    match period_of(&recurrent, 4) {
        Some(period) => model.set_size("full_attention_interval", period),
        None => model.set("attention.recurrent_layers", recurrent.clone()),
    }

    for (index, recurrent) in recurrent.into_iter().enumerate() {
        let mut block = model.block(index);
        block.copy_plus_one(NORMS)?;
        if recurrent {
            delta_net(&mut block)?;
        } else {
            block.copy(&[Q, K, V, O])?;
            block.copy_plus_one(&[Q_NORM, K_NORM])?;
        }
        feed_forward(&mut block)?;
    }
    model.root().copy_plus_one(OUTPUT_NORM)?;
    Vocabulary::read(model)?.write(model)
}

/// In a checkpoint, neighbouring value heads share a key head. In a GGUF file, value head `h` uses
/// key head `h % key_heads`, so everything that is laid out by value head is reordered.
fn delta_net(block: &mut Scope) -> Result<()> {
    let config = block.config;
    let (key_heads, heads) = (config.size("linear_num_key_heads")?, config.size("linear_num_value_heads")?);
    let (size, width) = (config.size("linear_value_head_dim")?, config.size("hidden_size")?);
    let query_key_rows = 2 * key_heads * config.size("linear_key_head_dim")?;
    if !heads.is_multiple_of(key_heads) {
        return Err(Error::Inconsistent(format!("{heads} value heads cannot share {key_heads} key heads")));
    }

    let source = move |head| head % key_heads * (heads / key_heads) + head / key_heads;
    // Leaves the first `skip` rows, after which each head has `size` of them.
    let reorder = |weight: Weight, skip: usize, size: usize| {
        weight.permute_rows(skip + heads * size, move |row| match row.checked_sub(skip) {
            Some(row) => skip + source(row / size) * size + row % size,
            None => row,
        })
    };
    block.copy_with(&[("linear_attn.in_proj_qkv", "attn_qkv")], |qkv| reorder(qkv, query_key_rows, size))?;
    block.copy_with(&[("linear_attn.conv1d", "ssm_conv1d")], |taps| {
        Ok(reorder(taps.squeeze(), query_key_rows, size)?.precise())
    })?;
    block.copy_with(&[("linear_attn.in_proj_z", "attn_gate")], |gate| reorder(gate, 0, size))?;
    let rates = [("linear_attn.in_proj_a", "ssm_alpha"), ("linear_attn.in_proj_b", "ssm_beta")];
    block.copy_with(&rates, |rate| reorder(rate, 0, 1))?;

    let decay = block.take("linear_attn.A_log")?.map(|log| -log.exp());
    block.put("ssm_a", reorder(decay, 0, 1)?);
    let bias = block.take("linear_attn.dt_bias")?;
    block.put("ssm_dt.bias", reorder(bias, 0, 1)?);

    block.copy(&[("linear_attn.norm", "ssm_norm")])?;
    block.copy_with(&[("linear_attn.out_proj", "ssm_out")], |out| {
        let shape = [width, heads * size];
        out.expect(&shape)?;
        Ok(out.gather(&shape, size, move |run| run / heads * heads + source(run % heads)))
    })
}
