//! Gemma 3n: AltUp, LAuReL, per-layer inputs, shared caches and sparse activations.

use std::f64::consts::SQRT_2;

use serde_json::json;

use super::common::{K, K_NORM, MLP, O, OUTPUT_NORM, Q, Q_NORM, V};
use super::gemma::{self, PER_LAYER_INPUT, SANDWICH_NORMS};
use crate::Result;
use crate::config::Config;
use crate::converter::{Converter, Names, Scope};
use crate::rope::Rope;
use crate::vocabulary::Vocabulary;
use crate::weight::Weight;

const LAUREL: Names = &[
    ("laurel.linear_left", "laurel_l"),
    ("laurel.linear_right", "laurel_r"),
    ("laurel.post_laurel_norm", "laurel_post_norm"),
];

pub fn convert(model: &mut Converter) -> Result<()> {
    model.config.set_defaults(json!({
        "num_key_value_heads": 2, "rope_theta": 1e6, "final_logit_softcapping": 30.0, "altup_correct_scale": true,
    }));
    let blocks = gemma::transformer(model)?;
    let config = model.config.clone();
    Rope::read(&config)?.write(model)?;
    gemma::sliding_rope(model)?;
    gemma::final_cap(model)?;
    model.copy_sizes(&[
        ("sliding_window", "attention.sliding_window"),
        ("altup_num_inputs", "altup.num_inputs"),
        ("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
    ])?;
    config.expect("altup_active_idx", &[json!(0)])?;
    model.set_size("altup.active_idx", 0);
    model.set("attention.sliding_window_pattern", config.special_blocks(5)?);
    let shared = config.require("num_kv_shared_layers")?;
    model.set_size("attention.shared_kv_layers", shared);
    model.set("activation_sparsity_scale", sparsity_scales(&config)?);

    gemma::per_layer_tables(model)?;
    let mut root = model.root();
    let extra_streams = (config.size("altup_num_inputs")? - 1).max(1);
    for (from, to) in
        [("altup_projections", "altup_proj"), ("altup_unembed_projections", "altup_unembd_proj")]
    {
        let streams = (0..extra_streams).map(|stream| root.take(&format!("{from}.{stream}.weight")));
        let stacked = Weight::stack(streams.collect::<Result<_>>()?)?;
        root.put(&format!("{to}.weight"), stacked);
    }
    root.copy(OUTPUT_NORM)?;

    for index in 0..blocks {
        let mut block = model.block(index);
        block.copy(&[&[Q, O, Q_NORM], MLP, SANDWICH_NORMS, LAUREL, PER_LAYER_INPUT].concat())?;
        if index < blocks.saturating_sub(shared) || block.has("self_attn.k_proj.weight") {
            block.copy(&[K, V, K_NORM])?;
        } else {
            unused_keys_and_values(&mut block)?;
        }
        altup(&mut block)?;
    }
    Vocabulary::read(model)?.write(model)
}

fn altup(block: &mut Scope) -> Result<()> {
    block.copy(&[("altup.modality_router", "altup_router"), ("altup.router_norm", "altup_router_norm")])?;
    let coefficients =
        [("altup.prediction_coefs", "altup_predict_coef"), ("altup.correction_coefs", "altup_correct_coef")];
    block.copy_with(&coefficients, |matrix| Ok(matrix.precise()))?;
    let scale = block.take("altup.correct_output_scale")?;
    let applies = block.config.flag("altup_correct_scale")?;
    block.put("altup_correct_scale.weight", if applies { scale } else { scale.map(|_| 1.0) });
    Ok(())
}

/// A block that borrows its cache never reads these, but llama.cpp requires them.
fn unused_keys_and_values(block: &mut Scope) -> Result<()> {
    let size = block.config.head_size()?;
    let projection =
        Weight::filled(&[block.config.kv_heads()? * size, block.config.size("hidden_size")?], 0.0);
    block.put("attn_k.weight", projection.clone());
    block.put("attn_v.weight", projection);
    block.put("attn_k_norm.weight", Weight::filled(&[size], 1.0));
    Ok(())
}

/// For each block, how many standard deviations above their mean its gates must be to pass.
fn sparsity_scales(config: &Config) -> Result<Vec<f32>> {
    let blocks = config.blocks()?;
    let usual = || (0..blocks).map(|index| if index < 10 && blocks > 10 { 0.95 } else { 0.0 }).collect();
    let shares = config.per_block("activation_sparsity_pattern")?.unwrap_or_else(usual);
    let widths = config.per_block::<f32>("intermediate_size")?.unwrap_or_default();
    // The model divides the variance by n, where readers of GGUF divide by n - 1.
    Ok(shares
        .into_iter()
        .zip(widths)
        .map(|(share, n)| normal_quantile(share) * ((n - 1.0) / n).sqrt())
        .collect())
}

/// The number of standard deviations below which a share `p` of a normal distribution lies.
fn normal_quantile(p: f64) -> f32 {
    if p <= 0.0 {
        return f32::NEG_INFINITY;
    }
    let (mut low, mut high) = (-10.0, 10.0);
    while high - low > 1e-9 {
        let middle = (low + high) / 2.0;
        *(if libm::erfc(-middle / SQRT_2) / 2.0 < p { &mut low } else { &mut high }) = middle;
    }
    low as f32
}
