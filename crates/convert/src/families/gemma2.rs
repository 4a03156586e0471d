//! Gemma 2: alternating windows, and caps on scores and logits.

use serde_json::json;

use super::common::{K, MLP, O, OUTPUT_NORM, Q, V};
use super::gemma::{self, SANDWICH_NORMS};
use crate::Result;
use crate::converter::Converter;
use crate::rope::Rope;
use crate::vocabulary::Vocabulary;

pub fn convert(model: &mut Converter) -> Result<()> {
    model.config.set_defaults(json!({"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}));
    let blocks = gemma::transformer(model)?;
    Rope::read(&model.config)?.write(model)?;
    gemma::periodic_window(model, 2)?;
    gemma::final_cap(model)?;
    model.set("attn_logit_softcapping", model.config.get("attn_logit_softcapping")?.unwrap_or(0_f32));

    let correction = gemma::query_correction(&model.config, 46)?;
    for index in 0..blocks {
        let mut block = model.block(index);
        block.copy_with(&[Q], |query| Ok(query.map(move |value| value * correction)))?;
        block.copy(&[&[K, V, O], MLP].concat())?;
        block.copy_plus_one(SANDWICH_NORMS)?;
    }
    model.root().copy_plus_one(OUTPUT_NORM)?;
    Vocabulary::read(model)?.write(model)
}
