//! Llama, and Mistral, which is the same within its window.

use std::f64::consts::TAU;

use super::common::{self, K, MLP, O, OUTPUT_NORM, PRE_NORMS, Q, V};
use crate::Result;
use crate::converter::Converter;
use crate::rope::{Rope, adjacent_pair_source};
use crate::vocabulary::Vocabulary;
use crate::weight::Weight;

pub fn convert(model: &mut Converter) -> Result<()> {
    let blocks = common::silu_transformer(model)?;
    let config = model.config.clone();
    let size = config.head_size()?;
    model.set_size("vocab_size", model.vocabulary_size);
    model.set_size("rope.dimension_count", size);
    if let Some(window) = config.get::<u32>("sliding_window")? {
        model.set("context_length", window.min(config.require("max_position_embeddings")?));
    }

    let rope = Rope::read(&config)?;
    if rope.kind == "llama3" {
        rope.write_base(model);
        model.root().put("rope_freqs.weight", llama3_factors(&rope, size)?);
    } else {
        rope.write(model)?;
    }

    for index in 0..blocks {
        let mut block = model.block(index);
        // GGUF's Llama rotates adjacent pairs.
        for (module, heads) in [(Q, config.heads()?), (K, config.kv_heads()?)] {
            let source = move |row| row / size * size + adjacent_pair_source(row % size, size);
            block.copy_with(&[module], |weight| weight.permute_rows(heads * size, source))?;
        }
        block.copy(&[&[V, O], PRE_NORMS, MLP].concat())?;
    }
    model.root().copy(OUTPUT_NORM)?;
    Vocabulary::read(model)?.write(model)
}

/// What divides each frequency: 1 for short waves, `factor` for long ones, and a blend between.
fn llama3_factors(rope: &Rope, size: usize) -> Result<Weight> {
    let read = |key| rope.parameters.require::<f64>(key);
    let (factor, context) = (read("factor")?, read("original_max_position_embeddings")?);
    let (low, high) = (read("low_freq_factor")?, read("high_freq_factor")?);
    let factors = (0..size / 2).map(|pair| {
        let turns = context / (TAU * rope.base.powf(2.0 * pair as f64 / size as f64));
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        (1.0 / (kept + (1.0 - kept) / factor)) as f32
    });
    Ok(Weight::vector(factors.collect()))
}
