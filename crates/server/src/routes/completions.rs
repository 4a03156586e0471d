//! `/v1/completions`.

use dacapo::{Logprobs, Tokenizer};
use serde_json::{Map, Value, json};

use super::openai::{Envelope, Sent, scored_token};
use crate::App;
use crate::choice::{Choice, Kind};
use crate::engine::Engine;
use crate::error::Result;
use crate::fields::Field;
use crate::format::asked_format;
use crate::prompt::plain_prompts;
use crate::protocol::{Moment, Protocol, Sse};
use crate::reply::Plan;
use crate::settings::{MAX_TOP_LOGPROBS, Settings};

pub fn plan(app: &App, engine: &Engine, body: &Field) -> Result<Plan> {
    let mut settings = Settings::read(app, engine, body)?;
    if body.at("best_of").count(1..=i64::MAX)?.is_some_and(|best_of| best_of > settings.choices) {
        return Err(body.at("best_of").error("cannot be greater than n"));
    }
    settings.echo = body.at("echo").flag()?;
    let logprobs = body.at("logprobs");
    settings.logprobs = match logprobs.value {
        Value::Bool(wanted) => wanted.then_some(0),
        _ => logprobs.count(0..=MAX_TOP_LOGPROBS)?,
    };
    let prompts = plain_prompts(engine, &body.at("prompt"), asked_format(body, body.at("response_format"))?)?;
    let protocol = Completions {
        envelope: Envelope::new(app, body, "cmpl-", ["text_completion"; 2])?,
        tokenizer: engine.tokenizer.clone(),
        sent: Sent::default(),
        offsets: Vec::new(),
    };
    settings.plan(engine, prompts, protocol)
}

struct Completions {
    envelope: Envelope,
    tokenizer: Tokenizer,
    sent: Sent,
    /// The characters of each choice's tokens that the stream has carried.
    offsets: Vec<usize>,
}

/// OpenAI's four lists, and beside them `content`, which llama-server gives.
fn logprobs(tokenizer: &Tokenizer, scored: &[(u32, Option<Logprobs>)], offset: &mut usize) -> Value {
    if scored.is_empty() {
        return Value::Null;
    }
    let (mut tokens, mut chosen, mut tops, mut offsets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (id, logprobs) in scored {
        tokens.push(tokenizer.decode(&[*id]));
        chosen.push(logprobs.as_ref().map(|logprobs| logprobs.chosen));
        tops.push(logprobs.as_ref().map(|logprobs| {
            // Broken characters share a text, and the likeliest of them keeps it.
            let mut top = Map::new();
            for &(id, logprob) in logprobs.top.iter().chain([&(*id, logprobs.chosen)]) {
                top.entry(tokenizer.decode(&[id])).or_insert(logprob.into());
            }
            top
        }));
        offsets.push(*offset);
        if tokenizer.bos() != Some(*id) {
            *offset += tokenizer.piece(*id).iter().filter(|byte| !(0x80..0xc0).contains(*byte)).count();
        }
    }
    let content: Vec<Value> = scored.iter().map(|token| scored_token(tokenizer, token)).collect();
    json!({"tokens": tokens, "token_logprobs": chosen, "top_logprobs": tops, "text_offset": offsets, "content": content})
}

impl Protocol for Completions {
    fn whole(&self, choices: &[Choice]) -> Value {
        self.envelope.whole(choices, |choice| {
            json!({"text": choice.text(&Kind::Content), "logprobs": logprobs(&self.tokenizer, &choice.scored, &mut 0)})
        })
    }

    fn stream(&mut self, moment: Moment, choices: &[Choice], out: &mut Sse) {
        let (index, text) = match moment {
            Moment::Text(index, text) => (index, text),
            Moment::Finished(index) => (index, ""),
            _ => return self.envelope.end(moment, choices, out),
        };
        self.offsets.resize(choices.len(), 0);
        let logprobs = logprobs(&self.tokenizer, self.sent.take(choices, index), &mut self.offsets[index]);
        self.envelope.chunk(choices, index, json!({"text": text, "logprobs": logprobs}), out);
    }
}
