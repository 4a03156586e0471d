//! `/v1/responses`, without stored state.

use dacapo::Chat;
use serde_json::{Value, json};

use super::openai;
use crate::App;
use crate::choice::{Block, Choice, Kind};
use crate::engine::Engine;
use crate::error::Result;
use crate::fields::Field;
use crate::format::asked_format;
use crate::prompt::{Prompt, chat_turn};
use crate::protocol::{Identity, Moment, Protocol, Sse, merged};
use crate::reply::Plan;
use crate::settings::Settings;

pub fn plan(app: &App, engine: &Engine, body: &Field) -> Result<Plan> {
    let settings = Settings::read_single(app, engine, body)?;
    let tools = body.at("tools").items()?.map(|tool| {
        let mut function = tool.value.as_object().cloned().unwrap_or_default();
        function.retain(|key, value| key != "type" && !value.is_null());
        json!({"type": tool.value["type"], "function": function})
    });
    let chat = openai::with_tool_choice(Chat::new(messages(body)?).tools(tools.collect()), body)?;
    let format = asked_format(body, body.at("text").object()?.at("format"))?;
    let thinking = openai::thinking(&body.at("reasoning").object()?.at("effort"))?;
    let prompt = Prompt::of_turn(engine, chat_turn(app, engine, body, chat, format, thinking)?)?;

    let given = |key: &str, default: Value| {
        Some(&body.value[key]).filter(|value| !value.is_null()).cloned().unwrap_or(default)
    };
    let echoed = json!({
        "tools": given("tools", json!([])),
        "tool_choice": given("tool_choice", json!("auto")),
        "parallel_tool_calls": given("parallel_tool_calls", json!(true)),
    });
    settings.plan(
        engine,
        vec![prompt],
        Responses { identity: Identity::new(app, "resp_"), echoed, sequence: 0 },
    )
}

/// `instructions` and `input` as chat messages.
fn messages(body: &Field) -> Result<Vec<Value>> {
    let instructions = body.at("instructions").get::<&str>()?;
    let mut messages = Vec::from_iter(instructions.map(|text| json!({"role": "system", "content": text})));
    let input = body.at("input");
    if input.value.as_array().is_none_or(Vec::is_empty) {
        messages.push(json!({"role": "user", "content": input.require::<&str>()?}));
        return Ok(messages);
    }
    for item in input.items()? {
        match item.at("type").get()?.unwrap_or("message") {
            "message" if item.value["role"] == "assistant" => {
                let turn = assistant_turn(&mut messages);
                turn["content"] = [turn["content"].as_str().unwrap_or_default(), &item.at("content").text()?]
                    .concat()
                    .into();
            }
            "message" => messages.push(
                json!({"role": item.at("role").require::<&str>()?, "content": item.at("content").text()?}),
            ),
            "reasoning" => {
                assistant_turn(&mut messages)["reasoning_content"] = item.at("content").text()?.into()
            }
            "function_call" => {
                let function =
                    json!({"name": item.at("name").require::<&str>()?, "arguments": item.value["arguments"]});
                let call = json!({"id": item.at("call_id").require::<&str>()?, "type": "function", "function": function});
                if let Value::Array(calls) = &mut assistant_turn(&mut messages)["tool_calls"] {
                    calls.push(call);
                }
            }
            "function_call_output" => messages.push(json!({
                "role": "tool",
                "tool_call_id": item.at("call_id").require::<&str>()?,
                "content": item.at("output").text()?,
            })),
            _ => {
                return Err(item
                    .at("type")
                    .error("must be message, reasoning, function_call or function_call_output"));
            }
        }
    }
    Ok(messages)
}

/// The assistant's consecutive items make one message.
fn assistant_turn(messages: &mut Vec<Value>) -> &mut Value {
    let turn = messages.pop_if(|last| last["role"] == "assistant");
    messages.push_mut(turn.unwrap_or(json!({"role": "assistant", "tool_calls": []})))
}

struct Responses {
    identity: Identity,
    /// The request's fields that a response repeats.
    echoed: Value,
    sequence: usize,
}

fn part(block: &Block) -> Option<Value> {
    match block.kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": block.text})),
        Kind::Content => {
            Some(json!({"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}))
        }
        Kind::Call(_) => None,
    }
}

fn item(block: &Block, done: bool) -> Value {
    let content = Vec::from_iter(part(block).filter(|_| done));
    let fields = match &block.kind {
        Kind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
        Kind::Content => json!({"type": "message", "role": "assistant", "content": content}),
        Kind::Call(name) => {
            json!({"type": "function_call", "call_id": block.id, "name": name, "arguments": block.text})
        }
    };
    merged(json!({"id": block.id, "status": if done { "completed" } else { "in_progress" }}), fields)
}

impl Responses {
    fn send(&mut self, name: &str, fields: Value, out: &mut Sse) {
        out.named(&format!("response.{name}"), merged(json!({"sequence_number": self.sequence}), fields));
        self.sequence += 1;
    }

    fn stream_block(&mut self, moment: Moment, choice: &Choice, out: &mut Sse) {
        let (block, index) = (choice.last_block(), choice.blocks.len() - 1);
        let stem = match block.kind {
            Kind::Reasoning => "reasoning_text",
            Kind::Content => "output_text",
            Kind::Call(_) => "function_call_arguments",
        };
        let placed =
            |fields| merged(json!({"item_id": block.id, "output_index": index, "content_index": 0}), fields);
        match moment {
            Moment::BlockOpened(_) => {
                self.send(
                    "output_item.added",
                    json!({"output_index": index, "item": item(block, false)}),
                    out,
                );
                if let Some(part) = part(block) {
                    self.send("content_part.added", placed(json!({"part": part})), out);
                }
            }
            Moment::Text(_, text) => {
                self.send(&format!("{stem}.delta"), placed(json!({"delta": text, "logprobs": []})), out)
            }
            _ => {
                let whole = match &block.kind {
                    Kind::Call(name) => json!({"name": name, "arguments": block.text}),
                    _ => json!({"text": block.text, "logprobs": []}),
                };
                self.send(&format!("{stem}.done"), placed(whole), out);
                if let Some(part) = part(block) {
                    self.send("content_part.done", placed(json!({"part": part})), out);
                }
                self.send("output_item.done", json!({"output_index": index, "item": item(block, true)}), out);
            }
        }
    }
}

impl Protocol for Responses {
    fn whole(&self, choices: &[Choice]) -> Value {
        let choice @ Choice { usage, .. } = &choices[0];
        let status = match choice.finish {
            None => "in_progress",
            Some(_) if choice.was_cut_short() => "incomplete",
            Some(_) => "completed",
        };
        let usage = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        });
        let response = json!({
            "id": self.identity.id,
            "object": "response",
            "created_at": self.identity.created,
            "model": self.identity.model,
            "status": status,
            "incomplete_details": choice.was_cut_short().then(|| json!({"reason": "max_output_tokens"})),
            "output": choice.blocks.iter().map(|block| item(block, true)).collect::<Value>(),
            "usage": choice.finish.as_ref().map(|_| usage),
        });
        merged(response, self.echoed.clone())
    }

    fn stream(&mut self, moment: Moment, choices: &[Choice], out: &mut Sse) {
        match moment {
            Moment::Start => {
                for name in ["created", "in_progress"] {
                    self.send(name, json!({"response": self.whole(choices)}), out);
                }
            }
            Moment::BlockOpened(_) | Moment::Text(..) | Moment::BlockClosed => {
                self.stream_block(moment, &choices[0], out)
            }
            Moment::Finished(_) => {}
            // As llama-server does, also when the status is `incomplete`: clients wait for this event.
            Moment::End => self.send("completed", json!({"response": self.whole(choices)}), out),
            Moment::Failed(error) => {
                let failure =
                    json!({"status": "failed", "error": {"code": "server_error", "message": error.message}});
                self.send("failed", json!({"response": merged(self.whole(choices), failure)}), out);
            }
        }
    }
}
