//! `/v1/responses`, without stored state.

mod input;
mod lark;
mod output;
mod tools;

use serde_json::{Value, json};

use super::conversation;
use crate::App;
use crate::effort::Effort;
use crate::engine::Engine;
use crate::error::Result;
use crate::fields::Field;
use crate::format::asked_format;
use crate::prompt::{Prompt, chat_turn};
use crate::protocol::Identity;
use crate::reply::Prepared;
use crate::settings::{MAX_TOP_LOGPROBS, Settings};
use input::History;
use output::Responses;

pub fn prepare(app: &App, engine: &Engine, body: &Field) -> Result<Prepared> {
    // `auto` changes nothing for an input that fits, so only one that does not is refused.
    let truncation = body.at("truncation");
    let truncates = truncation.get::<&str>()?.is_some_and(|mode| mode != "disabled");
    prepare_whole(app, engine, body).map_err(|mut error| {
        if truncates && error.is_overflow() {
            error.message.insert_str(0, "truncation is not supported, and ");
        }
        error
    })
}

fn prepare_whole(app: &App, engine: &Engine, body: &Field) -> Result<Prepared> {
    let mut settings = Settings::read_single(app, engine, body)?;
    let included = body.at("include").get::<Vec<&str>>()?.unwrap_or_default();
    let top = body.at("top_logprobs").count(0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    settings.logprobs = (top > 0 || included.contains(&"message.output_text.logprobs")).then_some(top);

    let mut effort = Effort::read(body)?;
    let History { messages, tools } = History::read(body, &mut effort)?;
    let protocol = Responses {
        identity: Identity::new(app, "resp_"),
        tokenizer: engine.tokenizer.clone(),
        tools: tools.addresses(),
        echoed: echoed(body).to_string(),
        sequence: 0,
        sent: 0,
    };
    let chat = tools.offer_as_openai(conversation::chat(messages, body)?, body)?;
    let format = asked_format(body, body.at("text").object()?.at("format"))?;
    let prompt = Prompt::of_turn(app, engine, chat_turn(app, engine, body, chat, format, effort)?)?;
    settings.prepare(engine, vec![prompt], protocol)
}

fn echoed(body: &Field) -> Value {
    let given = |key: &str, default: Value| {
        Some(&body.value[key]).filter(|value| !value.is_null()).cloned().unwrap_or(default)
    };
    json!({
        "tools": given("tools", json!([])),
        "tool_choice": given("tool_choice", json!("auto")),
        "parallel_tool_calls": given("parallel_tool_calls", json!(true)),
    })
}
