//! Anthropic's messages and OpenAI's responses.

use serde_json::{Value, json};

use crate::constraints::booking_schema;
use crate::model::Model;
use crate::{Server, hello, with};

const AGENT: Model = Model {
    fixture: "llama",
    template: "{# tools <tool_call> <think> #}{% for m in messages %}[{{ m.role }}]{{ m.content }}\
        {% for call in m.tool_calls %}{{ call.function.arguments.seats }}{% endfor %}{% endfor %}",
    words: &[
        "<think>Two.</think>",
        "Sure.",
        "<tool_call>",
        "{\"name\": \"book\", \"arguments\": {\"seats\": 2}}</tool_call>",
    ],
};

/// The kinds of event, with each run of one kind given once.
fn kinds(events: &[Value]) -> String {
    let mut kinds: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    kinds.dedup();
    kinds.join(" ")
}

#[test]
fn messages_have_anthropics_blocks_and_events() {
    let server = Server::of(AGENT, "");
    let tools = json!([{"name": "book", "input_schema": booking_schema()}]);
    let body = with(&hello(AGENT.script()), json!({"tools": tools, "max_tokens": 9}));
    let reply = server.ask("/v1/messages", &body);
    let [thinking, text, call] = &reply["content"].as_array().unwrap()[..] else { panic!("{reply}") };
    assert_eq!([&thinking["thinking"], &text["text"], &call["name"]], ["Two.", "Sure.", "book"]);
    assert_eq!((&call["input"], &reply["stop_reason"]), (&json!({"seats": 2}), &json!("tool_use")));

    let blocks = "content_block_start content_block_delta content_block_stop ".repeat(3);
    assert_eq!(
        kinds(&server.stream("/v1/messages", &body)),
        format!("message_start {blocks}message_delta message_stop")
    );
    let stopped = server.ask("/v1/messages", &with(&body, json!({"stop_sequences": ["re."]})));
    assert_eq!([&stopped["stop_reason"], &stopped["stop_sequence"]], ["stop_sequence", "re."]);

    let history = json!({"system": [{"type": "text", "text": "S"}], "messages": [
        {"role": "user", "content": "U"},
        {"role": "assistant", "content": reply["content"]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call["id"], "content": "R"}]},
    ]});
    let prompt = "[system]S[user]U[assistant]Sure.2[tool]R";
    let tokens = server.ask("/tokenize", &json!({"content": prompt, "add_special": true}))["tokens"].take();
    assert_eq!(
        server.ask("/v1/messages/count_tokens", &history)["input_tokens"],
        tokens.as_array().unwrap().len()
    );
}

#[test]
fn responses_have_openais_items_and_events_and_no_state() {
    let server = Server::of(AGENT, "");
    let tools = json!([{"type": "function", "name": "book", "parameters": booking_schema()}]);
    let body = with(&AGENT.script(), json!({"input": "Hello", "tools": tools}));
    let reply = server.ask("/v1/responses", &body);
    let [reasoning, message, call] = &reply["output"].as_array().unwrap()[..] else { panic!("{reply}") };
    assert_eq!([&reasoning["content"][0]["text"], &message["content"][0]["text"]], ["Two.", "Sure."]);
    assert_eq!([&call["type"], &call["name"], &reply["status"]], ["function_call", "book", "completed"]);

    let events = server.stream("/v1/responses", &body);
    let kinds = kinds(&events).replace("response.", "");
    assert!(kinds.starts_with("created ") && kinds.ends_with(" output_item.done completed"), "{kinds}");
    assert!(kinds.contains("output_item.added content_part.added output_text.delta output_text.done"));
    assert!(events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));

    let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "R"});
    let input = json!([{"role": "user", "content": "Hello"}, reasoning, message, call, result]);
    let next = server.ask("/v1/responses", &with(&body, json!({"input": input, "max_output_tokens": 1})));
    assert_eq!(next["incomplete_details"]["reason"], "max_output_tokens");
    assert!(next["usage"]["input_tokens"].as_u64() > reply["usage"]["input_tokens"].as_u64());
    server
        .post("/v1/responses", &with(&body, json!({"previous_response_id": "x"})))
        .invalid("previous_response_id");
}
