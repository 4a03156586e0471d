//! The routes that describe the server.

use std::time::Duration;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::native::sampling_fields;
use crate::error::{ApiError, Json, Result};
use crate::protocol::{merged, unix_time};
use crate::{App, Options, Shared};

pub async fn health(State(app): Shared) -> Result<Json> {
    if app.pool.is_none() {
        app.engine()?.model.health().map_err(|error| ApiError::unavailable(error.to_string()))?;
    }
    Ok(Json(json!({"status": "ok"})))
}

/// A loaded model's entry in the list of models.
pub fn described(app: &App) -> Result<Value> {
    let engine = app.engine()?;
    let info = engine.model.info();
    let meta = json!({
        "n_ctx": engine.layout.context,
        "n_ctx_train": info.context,
        "n_vocab": info.vocabulary,
        "n_embd": info.width,
        "n_params": info.parameters,
        "size": info.bytes,
    });
    let Options { alias, aliases, tags, .. } = &app.options;
    let loaded =
        json!({"aliases": aliases, "tags": tags, "meta": meta, "max_input_tokens": engine.layout.context});
    Ok(merged(identity(alias), loaded))
}

/// Both APIs list models. The fields from `type` on are Anthropic's.
pub fn identity(id: &str) -> Value {
    json!({
        "id": id,
        "object": "model",
        "created": unix_time(),
        "owned_by": "dacapo",
        "type": "model",
        "display_name": id,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
    })
}

pub async fn props(State(app): Shared) -> Result<Json> {
    properties(&app).map(Json)
}

pub fn properties(app: &App) -> Result<Value> {
    let engine = app.engine()?;
    let mut params = sampling_fields(&engine.defaults.sampling);
    params["n_predict"] = app.options.max_tokens.map_or(json!(-1), |limit| json!(limit));
    Ok(json!({
        "default_generation_settings": {"n_ctx": engine.layout.context, "params": params},
        "total_slots": engine.layout.sequences,
        "model_alias": app.options.alias,
        "model_path": app.options.path.file_name().unwrap_or_default().to_string_lossy(),
        "is_sleeping": false,
        "chat_template": engine.model.chat_template().unwrap_or_default(),
        "modalities": {"vision": engine.model.info().reads_images, "audio": false},
        "build_info": concat!("dacapo ", env!("CARGO_PKG_VERSION")),
    }))
}

/// Requests share one cache and own no slot, so the busy ones are simply listed first.
pub async fn slots(State(app): Shared) -> Result<Json> {
    if !app.options.slots {
        return Err(ApiError::switched_off("/slots is off; start the server without --no-slots"));
    }
    let engine = app.engine()?;
    let running = engine.totals().stats.running;
    let slot = |id| json!({"id": id, "n_ctx": engine.layout.context, "is_processing": id < running});
    Ok(Json((0..engine.layout.sequences).map(slot).collect()))
}

pub async fn metrics(State(app): Shared) -> Result<impl IntoResponse> {
    if !app.options.metrics {
        return Err(ApiError::switched_off("metrics are off; start the server with --metrics"));
    }
    let totals = app.engine()?.totals();
    let rate =
        |tokens: u64, time: Duration| if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() };
    let metrics = [
        ("prompt_tokens_total", totals.prompt_tokens as f64, "Prompt tokens computed"),
        (
            "prompt_tokens_cached_total",
            totals.cached_tokens as f64,
            "Prompt tokens taken from the prefix cache",
        ),
        ("prompt_seconds_total", totals.prompt_time.as_secs_f64(), "Time on prompts, summed over sequences"),
        ("tokens_predicted_total", totals.generated_tokens as f64, "Tokens generated"),
        (
            "tokens_predicted_seconds_total",
            totals.generation_time.as_secs_f64(),
            "Time generating, summed over sequences",
        ),
        (
            "queue_seconds_total",
            totals.queue_time.as_secs_f64(),
            "Time before the first step, summed over sequences",
        ),
        ("vision_seconds_total", totals.stats.tower_time.as_secs_f64(), "Time in the vision tower"),
        ("n_decode_total", totals.stats.steps as f64, "Steps run"),
        ("spec_decode_num_drafts_total", totals.stats.drafts as f64, "Drafts verified"),
        ("spec_decode_num_draft_tokens_total", totals.stats.drafted_tokens as f64, "Tokens drafted"),
        (
            "spec_decode_num_accepted_tokens_total",
            totals.stats.accepted_tokens as f64,
            "Drafted tokens accepted",
        ),
        ("plans_built_total", totals.stats.plans_built as f64, "Plans compiled"),
        (
            "preemptions_total",
            totals.stats.preemptions as f64,
            "Times that a sequence gave up its cache to resume later",
        ),
        ("requests_finished_total", totals.finished as f64, "Sequences that ran to their end"),
        ("requests_cancelled_total", totals.cancelled as f64, "Sequences whose client left"),
        ("requests_failed_total", totals.failed as f64, "Sequences that failed"),
        (
            "prompt_tokens_seconds",
            rate(totals.prompt_tokens, totals.prompt_time),
            "A prompt's mean tokens a second, since the start",
        ),
        (
            "predicted_tokens_seconds",
            rate(totals.generated_tokens, totals.generation_time),
            "A reply's mean tokens a second, since the start",
        ),
        ("requests_processing", totals.stats.running as f64, "Sequences running"),
        ("requests_deferred", totals.stats.waiting as f64, "Sequences waiting"),
    ];
    let lines = metrics.map(|(name, value, help)| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        format!("# HELP llamacpp:{name} {help}.\n# TYPE llamacpp:{name} {kind}\nllamacpp:{name} {value}\n")
    });
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], lines.concat()))
}
