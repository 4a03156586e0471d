//! Log-probabilities, as the APIs write them.

use std::sync::Arc;

use dacapo::Tokenizer;
use serde_json::{Map, Value, json};

use crate::choice::{Choice, Scored};
use crate::error::Result;
use crate::fields::Field;
use crate::lazy::Lazy;
use crate::settings::MAX_TOP_LOGPROBS;

/// JSON has no infinity. OpenAI writes this for a token that is all but impossible.
const LEAST: f32 = -9999.0;

/// A completion's `logprobs`: a count of alternatives, or a switch.
pub fn alternatives_asked(field: &Field) -> Result<Option<usize>> {
    match field.value {
        Value::Bool(wanted) => Ok(wanted.then_some(0)),
        _ => field.count(0..=MAX_TOP_LOGPROBS),
    }
}

fn each(scored: &[Arc<Scored>], mut write: impl FnMut(&Scored) -> Value + Send + 'static) -> Lazy {
    Lazy::list(Vec::from(scored).into_iter().map(move |token| write(&token)))
}

fn chosen(token: &Scored) -> Option<f32> {
    token.logprobs.as_ref().map(|logprobs| logprobs.chosen.max(LEAST))
}

fn alternatives(token: &Scored) -> impl Iterator<Item = (u32, f32)> {
    token.logprobs.iter().flat_map(|logprobs| &logprobs.top).map(|&(id, logprob)| (id, logprob.max(LEAST)))
}

/// Each token with its log-probability and its alternatives.
pub fn tokens(tokenizer: &Tokenizer, scored: &[Arc<Scored>]) -> Lazy {
    let tokenizer = tokenizer.clone();
    each(scored, move |token| {
        let entry = |id: u32, logprob: Option<f32>| json!({"id": id, "token": tokenizer.decode(&[id]), "bytes": tokenizer.piece(id), "logprob": logprob});
        let mut whole = entry(token.id, chosen(token));
        whole["top_logprobs"] = alternatives(token).map(|(id, logprob)| entry(id, Some(logprob))).collect();
        whole
    })
}

/// The four lists of OpenAI's completions, and beside them `content`, which llama-server gives.
/// `offset` counts the characters of the choice's tokens so far.
pub fn columns(tokenizer: &Tokenizer, scored: &[Arc<Scored>], offset: &mut usize) -> Lazy {
    if scored.is_empty() {
        return Value::Null.into();
    }
    let mut offsets = Vec::new();
    for token in scored {
        offsets.push(*offset);
        if tokenizer.bos() != Some(token.id) {
            *offset += tokenizer.piece(token.id).iter().filter(|byte| !(0x80..0xc0).contains(*byte)).count();
        }
    }
    let (for_texts, for_tops) = (tokenizer.clone(), tokenizer.clone());
    let top = move |token: &Scored| {
        let Some(logprob) = chosen(token) else { return Value::Null };
        // Broken characters share a text, and the likeliest of them keeps it.
        let mut top = Map::new();
        for (id, logprob) in alternatives(token).chain([(token.id, logprob)]) {
            top.entry(for_tops.decode(&[id])).or_insert(logprob.into());
        }
        top.into()
    };
    Lazy::field("tokens", each(scored, move |token| for_texts.decode(&[token.id]).into()))
        .with("token_logprobs", each(scored, |token| chosen(token).into()))
        .with("top_logprobs", each(scored, top))
        .with("text_offset", Lazy::list(offsets.into_iter().map(Value::from)))
        .with("content", tokens(tokenizer, scored))
}

/// Remembers how many of each choice's scored tokens a stream has carried.
#[derive(Default)]
pub struct Sent(Vec<usize>);

impl Sent {
    pub fn take<'a>(&mut self, choices: &'a [Choice], index: usize) -> &'a [Arc<Scored>] {
        self.0.resize(choices.len(), 0);
        let scored = &choices[index].scored;
        &scored[std::mem::replace(&mut self.0[index], scored.len())..]
    }
}
