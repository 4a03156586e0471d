//! `/v1/embeddings`.

use axum::body::Body;
use axum::extract::State;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use dacapo::{Event, Pooling, Request};
use serde_json::{Value, json};

use crate::engine::Engine;
use crate::error::{ApiError, Result};
use crate::fields::Field;
use crate::lazy::Lazy;
use crate::prepare::with_json;
use crate::prompt::{Prompt, adds_special_tokens, plain_prompts};
use crate::unsupported::Scope;
use crate::{App, Shared};

struct EmbeddingRequest {
    requests: Vec<Request>,
    pooling: Pooling,
    base64: bool,
    dimensions: usize,
}

fn prepare(_: &App, engine: &Engine, body: &Field) -> Result<EmbeddingRequest> {
    let pooling = engine
        .defaults
        .pooling
        .ok_or_else(|| ApiError::switched_off("embeddings are off; start the server with --embeddings"))?;
    let base64 = match body.at("encoding_format").get()? {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(body.at("encoding_format").error("must be float or base64")),
    };
    let width = engine.model.info().width;
    let dimensions = body.at("dimensions").count(1..=width as i64)?.unwrap_or(width);
    let adds_closing_token = adds_special_tokens(body)?;
    let request = |mut prompt: Prompt| {
        if prompt.text.is_some() && adds_closing_token {
            prompt.tokens.extend(engine.tokenizer.closing_token());
        }
        let first_row = if pooling == Pooling::Last { prompt.tokens.len().saturating_sub(1) } else { 0 };
        Request::new(prompt.tokens).max_tokens(0).logits(first_row)
    };
    let requests = plain_prompts(engine, body, "input", None)?.into_iter().map(request).collect();
    Ok(EmbeddingRequest { requests, pooling, base64, dimensions })
}

pub async fn embed(State(app): Shared, body: Body) -> Result<Lazy> {
    let EmbeddingRequest { requests, pooling, base64, dimensions } =
        with_json(&app, body, &[Scope::Tokens, Scope::Forward, Scope::Embedding], prepare).await?;
    let (mut sums, mut unfinished, mut tokens) =
        (vec![vec![0f64; dimensions]; requests.len()], requests.len(), 0);
    let mut events = app.engine()?.submit(requests)?;
    while unfinished > 0 {
        for event in events.receive().await? {
            match event {
                (index, Event::Logits { position, values, .. })
                    if pooling != Pooling::First || position == 0 =>
                {
                    sums[index].iter_mut().zip(values).for_each(|(sum, value)| *sum += f64::from(value))
                }
                (_, Event::Finished { usage, .. }) => {
                    (unfinished, tokens) = (unfinished - 1, tokens + usage.prompt_tokens)
                }
                (_, Event::Failed { error, .. }) => return Err(error.into()),
                _ => {}
            }
        }
    }

    let entry = move |(index, sum): (usize, Vec<f64>)| {
        let length = sum.iter().map(|value| value * value).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
        let unit = sum.iter().map(|value| (value / length) as f32);
        let embedding: Value = if base64 {
            BASE64_STANDARD.encode(unit.flat_map(f32::to_le_bytes).collect::<Vec<u8>>()).into()
        } else {
            unit.collect()
        };
        json!({"object": "embedding", "index": index, "embedding": embedding})
    };
    let list = json!({"object": "list", "model": app.options.alias, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}});
    Ok(Lazy::from(list).with("data", Lazy::list(sums.into_iter().enumerate().map(entry))))
}
