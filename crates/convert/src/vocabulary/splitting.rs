//! GGUF names a byte-level tokenizer's way of splitting text instead of describing it.

use serde_json::Value;

use super::patterns::{LLAMA3, QWEN2, QWEN35};
use super::tokenizer_json::{TokenizerJson, steps};
use crate::{Error, Result};

/// The value of `tokenizer.ggml.pre`.
pub fn name(json: &TokenizerJson) -> Result<&'static str> {
    let is_glm = json.added_tokens.iter().any(|token| token.content == "[gMASK]");
    let rules: Vec<_> = steps(&json.pre_tokenizer, "pretokenizers").iter().filter_map(Rule::of).collect();
    match rules[..] {
        [Rule::Gpt2] => Ok("gpt-2"),
        [Rule::EachDigit, Rule::Gpt2] => Ok("smollm"),
        [Rule::Pattern(LLAMA3)] => Ok(if is_glm { "glm4" } else { "llama-bpe" }),
        [Rule::Pattern(QWEN2)] => Ok("qwen2"),
        [Rule::Pattern(QWEN35)] => Ok("qwen35"),
        _ => Err(Error::Unsupported {
            what: format!("the pre-tokenizer {:.300}", json.pre_tokenizer.to_string()),
            remedy: "use a model with the tokenizer of GPT-2, SmolLM, Llama 3, Qwen, GLM or Gemma".into(),
        }),
    }
}

enum Rule<'a> {
    Gpt2,
    EachDigit,
    Pattern(&'a str),
    Other,
}

impl<'a> Rule<'a> {
    /// `None` for a step that splits nothing.
    fn of(step: &'a Value) -> Option<Self> {
        Some(match step["type"].as_str() {
            Some("ByteLevel") if step["add_prefix_space"] == true => Self::Other,
            Some("ByteLevel") if step["use_regex"] == false => return None,
            Some("ByteLevel") => Self::Gpt2,
            Some("Digits") if step["individual_digits"] == true => Self::EachDigit,
            Some("Split") => step["pattern"]["Regex"].as_str().map_or(Self::Other, Self::Pattern),
            _ => Self::Other,
        })
    }
}
