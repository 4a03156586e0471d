//! What OpenAI's routes have in common.

use dacapo::{Chat, Logprobs, Tokenizer, ToolChoice};
use serde_json::{Value, json};

use crate::App;
use crate::choice::{Choice, timings, total_usage};
use crate::error::Result;
use crate::fields::Field;
use crate::protocol::{Identity, Moment, Sse, merged};

/// Adds `tool_choice` and `parallel_tool_calls`.
pub fn with_tool_choice(chat: Chat, body: &Field) -> Result<Chat> {
    let field = body.at("tool_choice");
    let name = field.value["function"]["name"].as_str().or(field.value["name"].as_str());
    let choice = match (field.value.as_str(), name) {
        _ if !field.is_present() => ToolChoice::Auto,
        (Some("auto"), _) => ToolChoice::Auto,
        (Some("none"), _) => ToolChoice::None,
        (Some("required"), _) => ToolChoice::Required,
        (_, Some(name)) => ToolChoice::Named(name.to_owned()),
        _ => return Err(field.error("must be auto, none, required, or an object that names a function")),
    };
    Ok(chat.tool_choice(choice).parallel_tool_calls(body.at("parallel_tool_calls").get()?.unwrap_or(true)))
}

/// Models have a switch, not a dial: any effort but `none` turns reasoning on.
pub fn thinking(effort: &Field) -> Result<Option<bool>> {
    Ok(effort.get::<&str>()?.map(|effort| effort != "none"))
}

pub fn finish_reason(choice: &Choice) -> &'static str {
    match choice.calls().next() {
        _ if choice.was_cut_short() => "length",
        Some(_) => "tool_calls",
        None => "stop",
    }
}

/// A token with its log-probability and its alternatives.
pub fn scored_token(tokenizer: &Tokenizer, (id, logprobs): &(u32, Option<Logprobs>)) -> Value {
    let entry = |id: u32, logprob: Option<f32>| json!({"id": id, "token": tokenizer.decode(&[id]), "bytes": tokenizer.piece(id), "logprob": logprob});
    let top: Vec<Value> = logprobs
        .iter()
        .flat_map(|logprobs| &logprobs.top)
        .map(|&(id, logprob)| entry(id, Some(logprob)))
        .collect();
    merged(entry(*id, logprobs.as_ref().map(|logprobs| logprobs.chosen)), json!({"top_logprobs": top}))
}

/// Remembers how many of each choice's scored tokens a stream has carried.
#[derive(Default)]
pub struct Sent(Vec<usize>);

impl Sent {
    pub fn take<'a>(&mut self, choices: &'a [Choice], index: usize) -> &'a [(u32, Option<Logprobs>)] {
        self.0.resize(choices.len(), 0);
        let scored = &choices[index].scored;
        &scored[std::mem::replace(&mut self.0[index], scored.len())..]
    }
}

/// The object around the choices of a completion or a chat completion.
pub struct Envelope {
    identity: Identity,
    include_usage: bool,
    /// The `object` of a whole reply, and of a chunk.
    objects: [&'static str; 2],
}

impl Envelope {
    pub fn new(app: &App, body: &Field, prefix: &str, objects: [&'static str; 2]) -> Result<Self> {
        let include_usage = body.at("stream_options").object()?.at("include_usage").flag()?;
        Ok(Self { identity: Identity::new(app, prefix), include_usage, objects })
    }

    fn wrap(&self, object: &str, choices: Vec<Value>) -> Value {
        let Identity { id, model, created } = &self.identity;
        json!({"id": id, "object": object, "created": created, "model": model, "choices": choices})
    }

    fn totals(choices: &[Choice]) -> Value {
        let usage = total_usage(choices);
        let usage = json!({
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        });
        json!({"usage": usage, "timings": timings(choices)})
    }

    /// `fields` gives what a choice has besides its index and its reason.
    pub fn whole(&self, choices: &[Choice], fields: impl Fn(&Choice) -> Value) -> Value {
        let entry = |(index, choice)| {
            merged(json!({"index": index, "finish_reason": finish_reason(choice)}), fields(choice))
        };
        merged(
            self.wrap(self.objects[0], choices.iter().enumerate().map(entry).collect()),
            Self::totals(choices),
        )
    }

    /// The last chunk of a choice has its reason, and the last of all has the timings.
    pub fn chunk(&self, choices: &[Choice], index: usize, fields: Value, out: &mut Sse) {
        let reason = choices[index].finish.as_ref().map(|_| finish_reason(&choices[index]));
        let mut chunk = self
            .wrap(self.objects[1], vec![merged(json!({"index": index, "finish_reason": reason}), fields)]);
        if choices.iter().all(|choice| choice.finish.is_some()) {
            chunk["timings"] = timings(choices);
        }
        out.data(chunk);
    }

    /// Writes the moments that end a stream, and ignores the others.
    pub fn end(&self, moment: Moment, choices: &[Choice], out: &mut Sse) {
        match moment {
            Moment::End if self.include_usage => {
                out.data(merged(self.wrap(self.objects[1], Vec::new()), Self::totals(choices)))
            }
            Moment::End => {}
            Moment::Failed(error) => out.data(error.json()),
            _ => return,
        }
        out.data("[DONE]");
    }
}
