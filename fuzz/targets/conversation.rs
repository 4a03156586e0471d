//! A request's messages, tools, schema and template, as far as the prompt and the reply's grammar.
#![no_main]

use dacapo_fuzz::FORMATS;
use dacapo_text::{ChatTemplate, Conversation, Shape, ToolChoice};
use serde_json::Value;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(request) = serde_json::from_slice::<Value>(bytes) else { return };
    let list = |key: &str| request[key].as_array().cloned().unwrap_or_default();
    if let Some(source) = request["template"].as_str() {
        let _ = ChatTemplate::new(source);
    }
    let conversation = Conversation {
        messages: list("messages"),
        tools: list("tools"),
        tool_choice: match request["choice"].as_str() {
            None => ToolChoice::Auto,
            Some("") => ToolChoice::Required,
            Some(name) => ToolChoice::Named(name.into()),
        },
        shape: request.get("schema").cloned().map(Shape::Json),
        ..Conversation::default()
    };
    let prepared = FORMATS[bytes.len() % FORMATS.len()].prepare(&conversation);
    if let Some(grammar) = prepared.ok().and_then(|prepared| prepared.grammar) {
        dacapo_fuzz::follow(&grammar);
    }
});
