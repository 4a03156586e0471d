//! The keys and layers that most families share.

use crate::Result;
use crate::converter::{Converter, Names, Scope};
use crate::weight::Weight;

pub const Q: (&str, &str) = ("self_attn.q_proj", "attn_q");
pub const K: (&str, &str) = ("self_attn.k_proj", "attn_k");
pub const V: (&str, &str) = ("self_attn.v_proj", "attn_v");
pub const O: (&str, &str) = ("self_attn.o_proj", "attn_output");
pub const Q_NORM: (&str, &str) = ("self_attn.q_norm", "attn_q_norm");
pub const K_NORM: (&str, &str) = ("self_attn.k_norm", "attn_k_norm");
pub const MLP: Names =
    &[("mlp.gate_proj", "ffn_gate"), ("mlp.up_proj", "ffn_up"), ("mlp.down_proj", "ffn_down")];
pub const PRE_NORMS: Names = &[("input_layernorm", "attn_norm"), ("post_attention_layernorm", "ffn_norm")];
pub const OUTPUT_NORM: Names = &[("norm", "output_norm")];

/// Writes the sizes, the embedding table and the head. Returns the number of blocks.
pub fn transformer(model: &mut Converter) -> Result<usize> {
    let config = model.config.clone();
    config.expect("is_causal", &[true.into()])?;
    model.set_size("block_count", config.blocks()?);
    model.set("context_length", config.require::<u32>("max_position_embeddings")?);
    model.set_size("embedding_length", config.size("hidden_size")?);
    if let Some(widths) = config.per_block("intermediate_size")? {
        model.set_per_block("feed_forward_length", &widths);
    }
    model.set_size("attention.head_count", config.heads()?);
    model.set_size("attention.head_count_kv", config.kv_heads()?);
    model.set_size("attention.key_length", config.head_size()?);
    model.set_size("attention.value_length", config.head_size()?);
    model.set("attention.layer_norm_rms_epsilon", config.get("rms_norm_eps")?.unwrap_or(1e-6_f32));
    model.embedding_and_head()?;
    config.blocks()
}

/// [`transformer`], for the families whose activation is SiLU.
pub fn silu_transformer(model: &mut Converter) -> Result<usize> {
    model.config.expect("hidden_act", &["silu".into(), "swish".into()])?;
    transformer(model)
}

/// Writes the sizes of the routed experts. Returns their number.
pub fn expert_keys(model: &mut Converter) -> Result<usize> {
    let keys = ["num_local_experts", "n_routed_experts"];
    let count =
        model.config.size(keys.into_iter().find(|key| model.config.has(key)).unwrap_or("num_experts"))?;
    let used = if model.config.has("top_k_experts") { "top_k_experts" } else { "num_experts_per_tok" };
    model.set_size("expert_count", count);
    model.copy_sizes(&[
        (used, "expert_used_count"),
        ("moe_intermediate_size", "expert_feed_forward_length"),
    ])?;
    Ok(count)
}

/// The router and the experts, which a checkpoint has either one by one or stacked, gate above up.
pub fn routed_experts(block: &mut Scope, count: usize) -> Result<()> {
    block.copy_with(&[("mlp.gate", "ffn_gate_inp")], |router| Ok(router.precise()))?;
    if !block.has("mlp.experts.gate_up_proj") {
        for part in ["gate", "up", "down"] {
            let experts =
                (0..count).map(|expert| block.take(&format!("mlp.experts.{expert}.{part}_proj.weight")));
            let stacked = Weight::stack(experts.collect::<Result<_>>()?)?;
            block.put(&format!("ffn_{part}_exps.weight"), stacked);
        }
        return Ok(());
    }
    let (inner, width) = (block.config.size("moe_intermediate_size")?, block.config.size("hidden_size")?);
    let both = block.take("mlp.experts.gate_up_proj")?;
    both.expect(&[count, 2 * inner, width])?;
    for (half, name) in ["ffn_gate_exps.weight", "ffn_up_exps.weight"].into_iter().enumerate() {
        let shape = [count, inner, width];
        block.put(name, both.clone().gather(&shape, inner * width, move |expert| 2 * expert + half));
    }
    block.rename(&[("mlp.experts.down_proj", "ffn_down_exps.weight")])
}

pub fn shared_expert(block: &mut Scope, module: &str) -> Result<()> {
    ["gate", "up", "down"]
        .iter()
        .try_for_each(|part| block.copy(&[(&format!("{module}.{part}_proj"), &format!("ffn_{part}_shexp"))]))
}
