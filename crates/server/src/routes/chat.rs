//! `/v1/chat/completions` and `/apply-template`.

use dacapo::{Chat, Logprobs, Tokenizer, Turn};
use serde_json::{Value, json};

use super::openai::{self, Envelope, Sent, scored_token};
use crate::App;
use crate::choice::{Block, Choice, Kind};
use crate::engine::Engine;
use crate::error::Result;
use crate::fields::Field;
use crate::format::asked_format;
use crate::prompt::{Prompt, chat_turn};
use crate::protocol::{Moment, Protocol, Sse, merged};
use crate::reply::Plan;
use crate::settings::{MAX_TOP_LOGPROBS, Settings};

fn turn(app: &App, engine: &Engine, body: &Field) -> Result<Turn> {
    let chat = Chat::new(body.at("messages").require()?).tools(body.at("tools").get()?.unwrap_or_default());
    let format = asked_format(body, body.at("response_format"))?;
    let thinking = openai::thinking(&body.at("reasoning_effort"))?;
    chat_turn(app, engine, body, openai::with_tool_choice(chat, body)?, format, thinking)
}

pub fn apply_template(app: &App, engine: &Engine, body: &Field) -> Result<Value> {
    Ok(json!({"prompt": turn(app, engine, body)?.prompt}))
}

pub fn plan(app: &App, engine: &Engine, body: &Field) -> Result<Plan> {
    let mut settings = Settings::read(app, engine, body)?;
    settings.logprobs =
        match (body.at("logprobs").flag()?, body.at("top_logprobs").count(0..=MAX_TOP_LOGPROBS)?) {
            (true, top) => Some(top.unwrap_or(0)),
            (false, None | Some(0)) => None,
            (false, _) => return Err(body.at("top_logprobs").error("needs logprobs to be true")),
        };
    let protocol = ChatCompletions {
        envelope: Envelope::new(app, body, "chatcmpl-", ["chat.completion", "chat.completion.chunk"])?,
        tokenizer: engine.tokenizer.clone(),
        sent: Sent::default(),
    };
    settings.plan(engine, vec![Prompt::of_turn(engine, turn(app, engine, body)?)?], protocol)
}

struct ChatCompletions {
    envelope: Envelope,
    tokenizer: Tokenizer,
    sent: Sent,
}

impl ChatCompletions {
    fn logprobs(&self, scored: &[(u32, Option<Logprobs>)]) -> Value {
        let content: Vec<Value> = scored.iter().map(|token| scored_token(&self.tokenizer, token)).collect();
        if content.is_empty() { Value::Null } else { json!({"content": content}) }
    }

    fn delta(&mut self, choices: &[Choice], index: usize, delta: Value, out: &mut Sse) {
        let scored = self.sent.take(choices, index);
        self.envelope.chunk(choices, index, json!({"delta": delta, "logprobs": self.logprobs(scored)}), out);
    }
}

fn call((name, block): (&str, &Block)) -> Value {
    json!({"id": block.id, "type": "function", "function": {"name": name, "arguments": block.text}})
}

impl Protocol for ChatCompletions {
    fn whole(&self, choices: &[Choice]) -> Value {
        self.envelope.whole(choices, |choice| {
            let calls: Vec<Value> = choice.calls().map(call).collect();
            let content =
                Some(choice.text(&Kind::Content)).filter(|text| !text.is_empty() || calls.is_empty());
            let mut message = json!({"role": "assistant", "content": content});
            let reasoning = choice.text(&Kind::Reasoning);
            if !reasoning.is_empty() {
                message["reasoning_content"] = reasoning.into();
            }
            if !calls.is_empty() {
                message["tool_calls"] = calls.into();
            }
            json!({"message": message, "logprobs": self.logprobs(&choice.scored)})
        })
    }

    fn stream(&mut self, moment: Moment, choices: &[Choice], out: &mut Sse) {
        let of_last_call = |index: usize, fields: Value| json!({"tool_calls": [merged(json!({"index": choices[index].calls().count() - 1}), fields)]});
        match moment {
            Moment::Start => {
                for index in 0..choices.len() {
                    self.delta(choices, index, json!({"role": "assistant", "content": ""}), out);
                }
            }
            Moment::BlockOpened(index) => {
                if let block @ Block { kind: Kind::Call(name), .. } = choices[index].last_block() {
                    self.delta(choices, index, of_last_call(index, call((name, block))), out);
                }
            }
            Moment::Text(index, text) => {
                let delta = match choices[index].last_block().kind {
                    Kind::Reasoning => json!({"reasoning_content": text}),
                    Kind::Content => json!({"content": text}),
                    Kind::Call(_) => of_last_call(index, json!({"function": {"arguments": text}})),
                };
                self.delta(choices, index, delta, out);
            }
            Moment::Finished(index) => self.delta(choices, index, json!({}), out),
            _ => self.envelope.end(moment, choices, out),
        }
    }
}
