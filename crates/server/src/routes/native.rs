//! `/completion`, in llama-server's own shape.

use std::sync::Arc;

use dacapo::{Finish, Tokenizer};
use serde_json::json;

use super::logprobs::{self, Sent};
use crate::App;
use crate::choice::{Choice, Kind, Scored, timings};
use crate::engine::Engine;
use crate::error::Result;
use crate::fields::Field;
use crate::format::asked_format;
use crate::lazy::Lazy;
use crate::prompt::plain_prompts;
use crate::protocol::{Moment, Protocol, Sse};
use crate::reply::Prepared;
use crate::settings::Settings;

pub fn prepare(app: &App, engine: &Engine, body: &Field) -> Result<Prepared> {
    let mut settings = Settings::read(app, engine, body)?;
    // llama-server's penalties look at a window that includes the prompt.
    settings.sampling.reply_only_penalties = false;
    let asked = body.any_of(&["n_probs", "logprobs"]);
    settings.logprobs = logprobs::alternatives_asked(&asked)?.filter(|_| asked.value != 0);
    let prompts = plain_prompts(engine, body, "prompt", asked_format(body, body.at("response_format"))?)?;
    let protocol = Native {
        model: app.options.alias.clone(),
        return_tokens: body.at("return_tokens").flag()?,
        tokenizer: engine.tokenizer.clone(),
        sent: Sent::default(),
    };
    settings.prepare(engine, prompts, protocol)
}

struct Native {
    model: String,
    return_tokens: bool,
    tokenizer: Tokenizer,
    sent: Sent,
}

impl Native {
    fn entry(&self, index: usize, choice: &Choice, content: &str, scored: &[Arc<Scored>]) -> Lazy {
        let mut entry = Lazy::from(json!({
            "index": index,
            "content": content,
            "stop": choice.finish.is_some(),
            "tokens_predicted": choice.generated.len(),
            "tokens_evaluated": choice.usage.prompt_tokens,
        }));
        if !scored.is_empty() {
            entry = entry.with("completion_probabilities", logprobs::tokens(&self.tokenizer, scored));
        }
        let stop_type = match &choice.finish {
            None => return entry,
            Some(Finish::EndOfText) => "eos",
            Some(Finish::Stop(_)) => "word",
            Some(_) => "limit",
        };
        let ending = json!({
            "model": self.model,
            "tokens": if self.return_tokens { &choice.generated[..] } else { &[] },
            "stop_type": stop_type,
            "stopping_word": choice.stop_string().unwrap_or_default(),
            "truncated": choice.finish == Some(Finish::ContextFull) || choice.usage.dropped_tokens > 0,
            "timings": timings(std::slice::from_ref(choice)),
        });
        entry.merged(ending)
    }
}

impl Protocol for Native {
    fn whole(&self, choices: &[Choice]) -> Lazy {
        let entry = |(index, choice): (usize, &Choice)| {
            self.entry(index, choice, &choice.text(&Kind::Content), &choice.scored)
        };
        let mut entries: Vec<Lazy> = choices.iter().enumerate().map(entry).collect();
        if entries.len() == 1 { entries.remove(0) } else { Lazy::list(entries.into_iter()) }
    }

    fn stream(&mut self, moment: Moment, choices: &[Choice], out: &mut Sse) {
        let (index, text) = match moment {
            Moment::Text(index, text) => (index, text),
            Moment::Finished(index) => (index, ""),
            Moment::Failed(error) => return out.data(error.json()),
            _ => return,
        };
        let scored = self.sent.take(choices, index);
        out.data(self.entry(index, &choices[index], text, scored));
    }
}
