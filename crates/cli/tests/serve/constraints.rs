//! Formats, tool calls and reasoning.

use serde_json::{Value, json};

use crate::model::{Model, PLAIN_TEMPLATE, byte_token};
use crate::{CHAT, COMPLETIONS, Server, hello, joined, with};

/// For each family: the phrases by which its template is known, and its way to reason and to book.
const FAMILIES: [(&str, &[&str]); 9] = [
    ("tools \"parameters\": dictionary", &["{\"name\": \"bo", "ok\", \"parameters\": {\"se", "ats\": 2}}"]),
    ("", &["<tool_", "call>\n{\"name\": \"book\", \"arguments\": {\"se", "ats\": 2}}\n</tool_call>"]),
    (
        "tools <tool_call> <think>",
        &[
            "<think>\nTw",
            "o.\n</th",
            "ink>\n\n",
            "<tool_call>",
            "\n{\"name\": \"book\", \"arguments\": {\"se",
            "ats\": 2}}\n</tool_call>",
        ],
    ),
    (
        "tools <parameter= <think>",
        &[
            "<think>Two.</think>",
            "<tool_",
            "call>\n<function=book>\n<parameter=seats>\n",
            "2\n</parameter>\n</function>\n</tool_call>",
        ],
    ),
    (
        "tools <arg_key> <think>",
        &[
            "<think>Two.</think>",
            "<tool_",
            "call>book<arg_key>seats</arg_key><arg_value>",
            "2</arg_value></tool_call>",
        ],
    ),
    (
        "tools <|tool_call> <|channel>thought",
        &["<|channel>thought\nTwo.<channel|>", "<|tool_", "call>call:book{seats:", "2}<tool_call|>"],
    ),
    ("tools [TOOL_CALLS] [ARGS]", &["[TOOL_", "CALLS]book[ARGS]{\"se", "ats\": 2}"]),
    ("tools [TOOL_CALLS]", &["[TOOL_", "CALLS][{\"name\": \"book\", \"arguments\": {\"se", "ats\": 2}}]"]),
    // This one never closes its reasoning.
    (
        "tools <tool_call> <think>",
        &["<think>Two.\n", "<tool_call>{\"name\": \"book\", \"arguments\": {\"se", "ats\": 2}}</tool_call>"],
    ),
];

pub fn booking_schema() -> Value {
    let seats = json!({"type": "integer", "minimum": 1, "maximum": 9});
    json!({"type": "object", "properties": {"seats": seats}, "required": ["seats"]})
}

fn tools() -> Value {
    let functions = [json!({"name": "greet"}), json!({"name": "book", "parameters": booking_schema()})];
    functions.map(|function| json!({"type": "function", "function": function})).into()
}

fn parsed(text: &Value) -> Value {
    serde_json::from_str(text.as_str().unwrap()).unwrap_or_else(|error| panic!("{error} in {text}"))
}

fn assert_is_booking(booking: &Value) {
    let seats = booking["seats"].as_i64().filter(|seats| (1..=9).contains(seats));
    assert!(seats.is_some() && *booking == json!({"seats": seats}), "{booking}");
}

#[test]
fn every_familys_reasoning_and_calls_are_parsed_whole_and_streamed() {
    for (phrases, words) in FAMILIES {
        let model =
            Model { template: &format!("{{# {phrases} #}}{PLAIN_TEMPLATE}"), words, ..Model::default() };
        let (server, body) = (Server::of(model, ""), with(&hello(model.script()), json!({"tools": tools()})));
        let reasoning = if words[0].contains("Tw") { "Two." } else { "" };

        let choice = &server.ask(CHAT, &body)["choices"][0];
        let (message, function) = (&choice["message"], &choice["message"]["tool_calls"][0]["function"]);
        assert_eq!([&choice["finish_reason"], &function["name"]], ["tool_calls", "book"], "{choice}");
        assert_eq!(
            (parsed(&function["arguments"]), &message["content"]),
            (json!({"seats": 2}), &Value::Null)
        );
        assert_eq!(message["reasoning_content"].as_str().unwrap_or_default(), reasoning);

        let events = server.stream(CHAT, &body);
        let streamed = |at: &str| joined(&events, &format!("/choices/0/delta/{at}"));
        assert_eq!(["content", "reasoning_content"].map(streamed), ["", reasoning]);
        assert_eq!(streamed("tool_calls/0/function/name"), "book");
        assert_eq!(streamed("tool_calls/0/function/arguments"), function["arguments"]);
        assert!(streamed("tool_calls/0/id").starts_with("call_"));
        assert_eq!(joined(&events, "/choices/0/finish_reason"), "tool_calls");
    }
}

/// The model's weights are random, so only the constraint makes it write anything of use.
#[test]
fn the_tool_named_in_tool_choice_is_called_with_valid_arguments() {
    for (phrases, _) in FAMILIES {
        let template = &format!("{{# {phrases} #}}{PLAIN_TEMPLATE}");
        let server = Server::of(Model { template, ..Model::default() }, "");
        let choice = json!({"type": "function", "function": {"name": "book"}});
        // Only reasoning may start with these, and a random model would never end it.
        let no_reasoning = json!([[byte_token(b'h'), -100], [byte_token(b'c'), -100]]);
        let body =
            json!({"tools": tools(), "tool_choice": choice, "n": 4, "seed": 1, "logit_bias": no_reasoning});
        for choice in server.ask(CHAT, &hello(body))["choices"].as_array().unwrap() {
            let [call] = &choice["message"]["tool_calls"].as_array().expect(phrases)[..] else {
                panic!("{choice}")
            };
            assert_eq!([&choice["finish_reason"], &call["function"]["name"]], ["tool_calls", "book"]);
            assert_is_booking(&parsed(&call["function"]["arguments"]));
        }
    }
}

#[test]
fn a_template_without_tools_is_shown_them_unless_tool_choice_is_none() {
    let server = Server::new("");
    let shows_tools = |choice: &str| {
        let reply = server.ask("/apply-template", &hello(json!({"tools": tools(), "tool_choice": choice})));
        reply["prompt"].as_str().unwrap().contains("seats")
    };
    assert_eq!(["auto", "none"].map(shows_tools), [true, false]);
}

#[test]
fn schemas_json_objects_and_grammars_are_enforced() {
    let server = Server::new("");
    let content = |fields| server.ask(CHAT, &hello(fields))["choices"][0]["message"]["content"].take();
    let format = json!({"type": "json_schema", "json_schema": {"name": "b", "schema": booking_schema()}});
    assert_is_booking(&parsed(&content(json!({"response_format": format}))));
    assert_is_booking(&parsed(&content(json!({"json_schema": booking_schema()}))));

    let closing = [b'}', b'"'].map(|byte| (byte_token(byte), 20));
    let object =
        content(json!({"response_format": {"type": "json_object"}, "logit_bias": closing, "seed": 1}));
    assert!(parsed(&object).is_object());

    let grammar = r#"root ::= ("yes" | "no") "!"{2}"#;
    let text =
        server.ask(COMPLETIONS, &json!({"prompt": "Well?", "grammar": grammar}))["choices"][0]["text"].take();
    for answer in [content(json!({"grammar": grammar})), text] {
        assert!(answer == "yes!!" || answer == "no!!", "{answer}");
    }
}

#[test]
fn what_cannot_be_enforced_is_refused() {
    let server = Server::new("");
    let unique = json!({"type": "array", "uniqueItems": true});
    let tool =
        json!({"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": unique}}}});
    for (field, fields) in [
        ("grammar", json!({"grammar": "root ::= (\"a\""})),
        ("grammar", json!({"grammar": "root ::= missing"})),
        ("grammar", json!({"grammar": "root ::= \"a\"", "response_format": {"type": "json_object"}})),
        ("grammar cannot be enforced: no text", json!({"grammar": "root ::= root"})),
        ("response_format", json!({"response_format": {"type": "json_schema"}})),
        ("response_format", json!({"response_format": {"type": "json_object", "schema": unique}})),
        ("json_schema", json!({"json_schema": {"type": "nonsense"}})),
        ("guided_json", json!({"guided_json": booking_schema()})),
        ("tools", json!({"tools": [tool], "tool_choice": "required"})),
        ("tool_choice", json!({"tools": tools(), "tool_choice": {"function": {"name": "fly"}}})),
        ("ignore_eos", json!({"json_schema": {}, "ignore_eos": true})),
    ] {
        server.post(CHAT, &hello(fields)).invalid(field);
    }
}
