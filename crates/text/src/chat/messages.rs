//! Bringing messages as clients send them into the one form that every template expects.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::reply::tools::MAX_NAME_BYTES;
use crate::{Error, Result};

/// Checks OpenAI-style messages. Afterwards `content` is a string, arguments are maps, no key is
/// null, `developer` is `system`, and the leading system messages are one.
pub(super) fn normalise(messages: &[Value]) -> Result<Vec<Value>> {
    if messages.is_empty() {
        return Err(Error::Invalid("messages must not be empty".into()));
    }
    let mut names_by_call = HashMap::new();
    let mut result: Vec<Value> = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let message = normalise_one(message.clone(), &mut names_by_call)
            .map_err(|rest| Error::Invalid(format!("messages[{index}]{rest}")))?;
        match &mut result[..] {
            [first] if first["role"] == "system" && message["role"] == "system" => {
                append(first, content(&message))
            }
            _ => result.push(message),
        }
    }
    Ok(result)
}

/// An error is the rest of a sentence that starts with the message's own path.
fn normalise_one(mut message: Value, names_by_call: &mut HashMap<String, Value>) -> Result<Value, String> {
    let fields = message.as_object_mut().ok_or(" must be an object with a role and content")?;
    fields.retain(|key, value| !value.is_null() && (key != "tool_calls" || *value != json!([])));
    if let Some(reasoning) = fields.shift_remove("reasoning") {
        fields.entry("reasoning_content").or_insert(reasoning);
    }
    match message["role"].as_str() {
        Some("developer") => message["role"] = "system".into(),
        Some("system" | "user" | "assistant" | "tool") => {}
        _ => return Err(".role must be system, developer, user, assistant or tool".into()),
    }
    message["content"] = match &message["content"] {
        Value::String(text) => text.as_str().into(),
        Value::Array(parts) => joined_text(parts)?.into(),
        Value::Null if message["role"] == "assistant" => "".into(),
        _ => return Err(".content must be a string or a list of text parts".into()),
    };

    if let Some(calls) = message.get_mut("tool_calls") {
        for (index, call) in calls.as_array_mut().ok_or(".tool_calls must be a list")?.iter_mut().enumerate()
        {
            normalise_call(call).map_err(|rest| format!(".tool_calls[{index}].function.{rest}"))?;
            names_by_call.insert(call["id"].to_string(), call["function"]["name"].clone());
        }
    }
    if let Some(name) = message.get("tool_call_id").and_then(|id| names_by_call.get(&id.to_string())) {
        message["name"] = name.clone();
    }
    Ok(message)
}

fn joined_text(parts: &[Value]) -> Result<String, String> {
    let text = |(index, part): (usize, &Value)| match part["text"].as_str() {
        Some(text) => Ok(text.to_owned()),
        None => {
            Err(format!(".content[{index}] has type {} and no text; only text is supported", part["type"]))
        }
    };
    Ok(parts.iter().enumerate().map(text).collect::<Result<Vec<_>, _>>()?.join("\n"))
}

fn normalise_call(call: &mut Value) -> Result<(), String> {
    if call["function"]["name"].as_str().is_none_or(|name| name.len() > MAX_NAME_BYTES) {
        return Err(format!("name must be a string of at most {MAX_NAME_BYTES} bytes"));
    }
    let arguments = match call["function"]["arguments"].take() {
        Value::Null => json!({}),
        Value::String(text) if text.trim().is_empty() => json!({}),
        Value::String(text) => serde_json::from_str(&text).unwrap_or_default(),
        other => other,
    };
    if !arguments.is_object() {
        return Err("arguments must be a JSON object, or a string that holds one".into());
    }
    call["function"]["arguments"] = arguments;
    Ok(())
}

pub(super) fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn append(message: &mut Value, text: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.push_str(if content.is_empty() { "" } else { "\n\n" });
        content.push_str(text);
    }
}

/// For strict templates: system messages after the first `kept_system` become the user's, and
/// neighbours of one role become one message.
pub(super) fn alternate(messages: &[Value], kept_system: usize) -> Vec<Value> {
    let mut result: Vec<Value> = Vec::new();
    for (index, mut message) in messages.iter().cloned().enumerate() {
        if message["role"] == "system" && index >= kept_system {
            message["role"] = "user".into();
        }
        let is_plain = |message: &Value| message["role"] != "tool" && message["tool_calls"].is_null();
        match result.last_mut() {
            Some(last) if last["role"] == message["role"] && is_plain(last) && is_plain(&message) => {
                append(last, content(&message))
            }
            _ => result.push(message),
        }
    }
    result
}

/// For a template without tools: explains them in the system message, and writes earlier calls and
/// their results as ordinary turns.
pub(super) fn spell_out_tools(messages: &mut Vec<Value>, tools: &[Value]) {
    for message in messages.iter_mut() {
        if message["role"] == "tool" {
            let text = format!("<tool_response>\n{}\n</tool_response>", content(message));
            *message = json!({"role": "user", "content": text});
        }
        let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
        for call in calls.iter().filter_map(Value::as_array).flatten() {
            let (name, arguments) = (&call["function"]["name"], &call["function"]["arguments"]);
            append(
                message,
                &format!("<tool_call>\n{{\"name\": {name}, \"arguments\": {arguments}}}\n</tool_call>"),
            );
        }
    }
    if tools.is_empty() {
        return;
    }
    if messages.first().is_none_or(|first| first["role"] != "system") {
        messages.insert(0, json!({"role": "system", "content": ""}));
    }
    let list: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let guide = format!(
        "You can call these tools:\n{list}\nTo call one, write:\n\
         <tool_call>\n{{\"name\": \"TOOL\", \"arguments\": {{\"ARGUMENT\": VALUE}}}}\n</tool_call>\n\
         Its result arrives between <tool_response> tags. When no tool is needed, just answer."
    );
    append(&mut messages[0], &guide);
}
