//! Refuses a key of the architecture that would change the result and that the model did not read.
//!
//! Converters add keys all the time, and most only describe a model. So a key counts if a word of its
//! name is about the computation, unless it is known to have no effect on this graph or at this value.

use dacapo_gguf::{FromValue, Value};
use dacapo_graph::{Graph, Op, Unary, Window};

use crate::keys::Table;
use crate::{Error, Result};

/// Matched against the parts of a name between its dots and underscores.
const COMPUTATION: &[&str] = &[
    "activation",
    "alibi",
    "altup",
    "attention",
    "attn",
    "bias",
    "clamp",
    "expert",
    "experts",
    "feat",
    "logit",
    "loop",
    "loops",
    "moe",
    "multiplier",
    "norm",
    "rescale",
    "residual",
    "rope",
    "router",
    "scale",
    "scaling",
    "shift",
    "softcapping",
    "ssm",
    "window",
];

/// The keys of the encoders whose tensors generating text does not use.
const OTHER_MODELS: &[&str] = &["vision.", "audio.", "mm."];

/// These never change the logits of a text.
const DESCRIPTIVE: &[&str] = &[
    // Sizes, which the shapes of the tensors state too.
    "attention.head_count_kv",
    "attention.key_length",
    "attention.value_length",
    "expert_feed_forward_length",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    // Parameters of something that another key or a tensor would have to switch on.
    "attention.layer_norm_epsilon",
    "attention.sliding_window_pattern",
    "attention.temperature_length",
    "expert_group_used_count",
    // For text, all sections of a multimodal RoPE have the same position.
    "rope.dimension_sections",
    "rope.mrope_interleaved",
    "rope.mrope_section",
    // How the model was trained.
    "altup.lr_multiplier",
    "rope.scaling.finetuned",
];

/// These are off at 0, as most keys are, and have no effect at 1 either.
const NEUTRAL_AT_ONE: &[&str] = &[
    "attention.output_scale",
    "attention.value_scale",
    "embedding_scale",
    "expert_gating_func",
    "expert_group_count",
    "expert_group_scale",
    "logit_scale",
    "moe_every_n_layers",
    "residual_scale",
    "rope.scaling.alpha",
];

/// For these, only 1 or true is what the model files compute.
const ONLY_ONE: &[&str] = &[
    "altup.correct_scale",
    "rope.partial_rotary_factor",
    "rope.scaling.yarn_ext_factor",
    "ssm.v_head_reordered",
];

pub fn check(table: &Table<'_>, graph: &Graph) -> Result<()> {
    match table.unread().find(|&(key, value)| has_effect(key, value, table, graph)) {
        Some((key, value)) => Err(Error::UnreadKey {
            key: table.full(key).escape_debug().take(200).collect(),
            value: value.to_string(),
        }),
        None => Ok(()),
    }
}

fn has_effect(key: &str, value: &Value, table: &Table<'_>, graph: &Graph) -> bool {
    let starts_with = |prefixes: &[&str]| prefixes.iter().any(|prefix| key.starts_with(prefix));
    if !key.split(['.', '_']).any(|word| COMPUTATION.contains(&word))
        || starts_with(OTHER_MODELS)
        || DESCRIPTIVE.contains(&key)
    {
        return false;
    }
    let uses = |is_op: fn(&Op) -> bool| graph.nodes.iter().any(|node| is_op(&node.op));
    let slides = graph.caches.iter().any(|cache| cache.window != Window::Full);
    let is_neutral = match key {
        // A key has no effect if the model has no layer of its kind.
        _ if starts_with(&["expert_"]) && !uses(|op| matches!(op, Op::ExpertMatMul(_))) => true,
        _ if starts_with(&["ssm."]) && graph.states.is_empty() => true,
        _ if starts_with(&["attention.", "rope."]) && graph.caches.is_empty() => true,
        _ if let Some(global) = key.strip_suffix("_swa") => {
            !slides || table.value(global).is_some_and(|global| all(value, |x| Some(x) == number(global)))
        }
        "attention.sliding_window" => {
            let context = table.value("context_length").and_then(number).unwrap_or(f64::INFINITY);
            all(value, |window| window == 0.0 || window >= context)
        }
        "hidden_activation" => match <&str>::from_value(value) {
            Some("silu" | "swish" | "swiglu") => uses(|op| matches!(op, Op::Unary(Unary::Silu))),
            Some("gelu" | "gelu_pytorch_tanh" | "geglu") => uses(|op| matches!(op, Op::Unary(Unary::Gelu))),
            _ => false,
        },
        _ if ONLY_ONE.contains(&key) => all(value, |x| x == 1.0),
        _ if NEUTRAL_AT_ONE.contains(&key) => all(value, |x| x == 0.0 || x == 1.0),
        _ => all(value, |x| x == 0.0),
    };
    !is_neutral
}

/// Whether a number, or each in an array, passes a test. False and true count as 0 and 1.
fn all(value: &Value, test: impl Fn(f64) -> bool) -> bool {
    match value {
        Value::Array(array) => array.iter().all(|element| number(&element).is_some_and(&test)),
        _ => number(value).is_some_and(test),
    }
}

fn number(value: &Value) -> Option<f64> {
    f64::from_value(value).or_else(|| bool::from_value(value).map(f64::from))
}
