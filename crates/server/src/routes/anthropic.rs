//! `/v1/messages`, in Anthropic's shape.

use dacapo::{Chat, ToolChoice, Turn};
use serde_json::{Value, json};

use super::tokens::check_text;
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
    settings.plan(
        engine,
        vec![Prompt::of_turn(engine, turn(app, engine, body)?)?],
        Messages(Identity::new(app, "msg_")),
    )
}

pub fn count_tokens(app: &App, engine: &Engine, body: &Field) -> Result<Value> {
    let text = turn(app, engine, body)?.prompt;
    check_text(&body.at("messages"), &engine.tokenizer, &text)?;
    Ok(json!({"input_tokens": engine.tokenizer.encode(&text).len()}))
}

fn turn(app: &App, engine: &Engine, body: &Field) -> Result<Turn> {
    let mut messages = Vec::new();
    for message in body.at("messages").items()? {
        translate(&message, &mut messages)?;
    }
    if !messages.is_empty() && body.at("system").is_present() {
        messages.insert(0, json!({"role": "system", "content": body.at("system").text()?}));
    }
    let tools = body.at("tools").items()?.map(|tool| {
        let function = json!({
            "name": tool.at("name").require::<&str>()?,
            "description": tool.at("description").get::<&str>()?.unwrap_or_default(),
            "parameters": tool.at("input_schema").require::<Value>()?,
        });
        let strict = if tool.at("strict").flag()? { json!({"strict": true}) } else { json!({}) };
        Ok(json!({"type": "function", "function": merged(function, strict)}))
    });

    let choice = body.at("tool_choice").object()?;
    let tool_choice = match choice.at("type").get()? {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("any") => ToolChoice::Required,
        Some("tool") => ToolChoice::Named(choice.at("name").require()?),
        Some(_) => return Err(choice.at("type").error("must be auto, none, any or tool")),
    };
    let chat = Chat::new(messages)
        .tools(tools.collect::<Result<_>>()?)
        .tool_choice(tool_choice)
        .parallel_tool_calls(!choice.at("disable_parallel_tool_use").flag()?);
    let typed = Some(body.at("output_config").object()?.at("format")).filter(Field::is_present);
    let format = asked_format(body, typed.unwrap_or(body.at("output_format")))?;
    let thinking = body.at("thinking").object()?.at("type").get::<&str>()?.map(|kind| kind != "disabled");
    chat_turn(app, engine, body, chat, format, thinking)
}

/// Appends a message in OpenAI's shape, after one for each tool result that it holds.
fn translate(message: &Field, messages: &mut Vec<Value>) -> Result<()> {
    let (role, content) = (message.at("role").require::<&str>()?, message.at("content"));
    if !content.value.is_array() {
        messages.push(json!({"role": role, "content": content.require::<&str>()?}));
        return Ok(());
    }
    let (mut texts, mut calls, mut reasoning) = (Vec::new(), Vec::new(), None);
    let earlier = messages.len();
    for block in content.items()? {
        match block.at("type").require()? {
            "text" => texts.push(block.at("text").require::<&str>()?),
            "thinking" => reasoning = Some(block.at("thinking").require::<&str>()?),
            "redacted_thinking" => {}
            "tool_use" => calls.push(json!({
                "id": block.at("id").require::<&str>()?,
                "type": "function",
                "function": {"name": block.at("name").require::<&str>()?, "arguments": block.at("input").object()?.value},
            })),
            "tool_result" => messages.push(json!({
                "role": "tool",
                "tool_call_id": block.at("tool_use_id").require::<&str>()?,
                "content": block.at("content").text()?,
            })),
            _ => return Err(block.at("type").error("must be text, thinking, tool_use or tool_result")),
        }
    }
    if !texts.is_empty() || messages.len() == earlier {
        messages.push(json!({"role": role, "content": texts.join("\n"), "reasoning_content": reasoning, "tool_calls": calls}));
    }
    Ok(())
}

struct Messages(Identity);

fn content_block(Block { kind, id, text }: &Block) -> Value {
    match kind {
        Kind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
        Kind::Content => json!({"type": "text", "text": text}),
        Kind::Call(name) => {
            let input = serde_json::from_str(text).unwrap_or(json!({}));
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

fn ending(choice: &Choice) -> Value {
    let reason = choice.finish.as_ref().map(|_| match (choice.stop_string(), choice.calls().next()) {
        _ if choice.was_cut_short() => "max_tokens",
        (Some(_), _) => "stop_sequence",
        (_, Some(_)) => "tool_use",
        _ => "end_turn",
    });
    json!({"stop_reason": reason, "stop_sequence": choice.stop_string()})
}

fn usage(Choice { usage, .. }: &Choice) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.generated_tokens,
    })
}

impl Protocol for Messages {
    fn whole(&self, choices: &[Choice]) -> Value {
        let message = json!({
            "id": self.0.id,
            "type": "message",
            "role": "assistant",
            "model": self.0.model,
            "content": choices[0].blocks.iter().map(content_block).collect::<Value>(),
            "usage": usage(&choices[0]),
        });
        merged(message, ending(&choices[0]))
    }

    fn stream(&mut self, moment: Moment, choices: &[Choice], out: &mut Sse) {
        let choice = &choices[0];
        let index = choice.blocks.len().saturating_sub(1);
        match moment {
            Moment::Start => out.named("message_start", json!({"message": self.whole(choices)})),
            Moment::BlockOpened(_) => out.named(
                "content_block_start",
                json!({"index": index, "content_block": content_block(choice.last_block())}),
            ),
            Moment::Text(_, text) => {
                let delta = match choice.last_block().kind {
                    Kind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Content => json!({"type": "text_delta", "text": text}),
                    Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": text}),
                };
                out.named("content_block_delta", json!({"index": index, "delta": delta}));
            }
            Moment::BlockClosed => out.named("content_block_stop", json!({"index": index})),
            Moment::Finished(_) => {
                out.named("message_delta", json!({"delta": ending(choice), "usage": usage(choice)}))
            }
            Moment::End => out.named("message_stop", json!({})),
            Moment::Failed(error) => out.named("error", error.json()),
        }
    }
}
