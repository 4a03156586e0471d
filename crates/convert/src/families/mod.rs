//! One file for each family, and the table that picks it.

mod common;
mod deepseek2;
mod gemma;
mod gemma2;
mod gemma3;
mod gemma3n;
mod gemma4;
mod llama;
mod qwen;
mod qwen35;

use crate::config::Config;
use crate::converter::Converter;
use crate::{Error, Result};

pub struct Family {
    /// What `config.json` calls it, less the `_text` of a multimodal model's text part.
    model_type: &'static str,
    pub architecture: &'static str,
    pub convert: fn(&mut Converter) -> Result<()>,
}

const FAMILIES: &[Family] = &[
    Family { model_type: "llama", architecture: "llama", convert: llama::convert },
    Family { model_type: "mistral", architecture: "llama", convert: llama::convert },
    Family { model_type: "qwen2", architecture: "qwen2", convert: qwen::qwen2 },
    Family { model_type: "qwen3", architecture: "qwen3", convert: qwen::qwen3 },
    Family { model_type: "qwen3_moe", architecture: "qwen3moe", convert: qwen::qwen3_moe },
    Family { model_type: "qwen3_5", architecture: "qwen35", convert: qwen35::dense },
    Family { model_type: "qwen3_5_moe", architecture: "qwen35moe", convert: qwen35::with_experts },
    Family { model_type: "gemma", architecture: "gemma", convert: gemma::convert },
    Family { model_type: "gemma2", architecture: "gemma2", convert: gemma2::convert },
    Family { model_type: "gemma3", architecture: "gemma3", convert: gemma3::convert },
    Family { model_type: "gemma3n", architecture: "gemma3n", convert: gemma3n::convert },
    Family { model_type: "gemma4", architecture: "gemma4", convert: gemma4::convert },
    Family { model_type: "glm4_moe_lite", architecture: "deepseek2", convert: deepseek2::convert },
    Family { model_type: "deepseek_v3", architecture: "deepseek2", convert: deepseek2::convert },
];

impl Family {
    pub fn of(config: &Config) -> Result<&'static Self> {
        let model_type: String = config.require("model_type")?;
        let wanted = model_type.strip_suffix("_text").unwrap_or(&model_type);
        let family = FAMILIES.iter().find(|family| family.model_type == wanted).ok_or_else(|| {
            let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            Error::Unsupported {
                what: format!("a model of type {model_type:?}"),
                remedy: format!("choose one of type {}", known.join(", ")),
            }
        })?;
        if config.has("quantization_config") {
            return Err(Error::Unsupported {
                what: "a checkpoint that is already quantized".into(),
                remedy: "use the original in F32, F16 or BF16".into(),
            });
        }
        Ok(family)
    }
}
