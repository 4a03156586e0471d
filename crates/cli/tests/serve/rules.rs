//! The reasoning budget, penalties, token lists and context shift, on the routes that have them.

use serde_json::{Value, json};

use crate::model::{Model, byte_token, saying};
use crate::{CHAT, COMPLETIONS, Server, hello, joined, with};

const THINKING: &str = "{# </think> #}{% for m in messages %}{{ m.content }}{% endfor %}<think>";

/// The fields that make the model write this byte for as long as it may.
fn repeating(byte: u8, max_tokens: usize) -> Value {
    json!({"logit_bias": [[byte_token(byte), 100]], "temperature": 0, "max_tokens": max_tokens})
}

fn parts(reply: &Value) -> [&str; 2] {
    ["reasoning_content", "content"]
        .map(|key| reply["choices"][0]["message"][key].as_str().unwrap_or_default())
}

#[test]
fn reasoning_ends_at_the_requests_budget_or_else_the_servers() {
    let model = Model { template: THINKING, words: &["</think>"], ..Model::default() };
    let (server, body) = (Server::of(model, "--reasoning-budget 4"), hello(repeating(b'a', 8)));
    for (fields, expected) in [
        (json!({}), ["aaaa", "aaa"]),
        (json!({"thinking_budget_tokens": -1}), ["aaaa", "aaa"]),
        (json!({"thinking_budget_tokens": 0}), ["", "aaaaaaa"]),
        (json!({"reasoning_budget_tokens": 1}), ["a", "aaaaaa"]),
        (json!({"thinking_token_budget": 6}), ["aaaaaa", "a"]),
        (json!({"reasoning": {"max_tokens": 2}, "reasoning_budget": 3}), ["aa", "aaaaa"]),
        (json!({"grammar": r#"root ::= "no""#}), ["aaaa", "no"]),
        (json!({"stop": "aa"}), ["aaaa", ""]),
    ] {
        assert_eq!(parts(&server.ask(CHAT, &with(&body, fields.clone()))), expected, "{fields}");
    }
    let anthropic = with(&body, json!({"thinking": {"type": "enabled", "budget_tokens": 2}}));
    let events = server.stream("/v1/messages", &anthropic);
    assert_eq!([joined(&events, "/delta/thinking"), joined(&events, "/delta/text")], ["aa", "aaaaa"]);

    // The budget ends after the first of a character's three bytes.
    let reply = server.ask(CHAT, &with(&hello(repeating(0xe2, 4)), json!({"thinking_token_budget": 1})));
    assert!(matches!(parts(&reply)[0].as_bytes(), [0xe2, _, _]), "{reply}");

    for (path, body) in [
        (COMPLETIONS, json!({"prompt": "a", "thinking_token_budget": 2})),
        (CHAT, hello(json!({"thinking_token_budget": -2}))),
    ] {
        let reply = server.post(path, &body);
        assert!(reply.status == 400 && reply.body.contains("thinking_token_budget"), "{}", reply.body);
    }
}

#[test]
fn a_call_that_began_within_the_reasoning_outlasts_the_budget() {
    let call =
        ["So. ", "<tool_call>\n", r#"{"name": "f", "arguments": {"a": "x"#, "yz", "\"}}\n</tool_call>"];
    let model = Model {
        template: "{# </think> #}{{ messages[-1].content }}<think>",
        words: &call,
        ..Model::default()
    };
    let server = Server::of(model, "");
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]);
    for budget in 2..=5 {
        let fields = json!({"tools": tools, "thinking_token_budget": budget, "max_tokens": 20});
        let reply = server.ask(CHAT, &hello(with(&model.script(), fields)));
        let arguments = &reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"];
        assert_eq!((parts(&reply), arguments), (["So.", ""], &json!(r#"{"a": "xyz"}"#)), "{budget}");
    }
}

#[test]
fn openais_penalties_count_the_whole_reply_and_llama_servers_count_a_window_with_the_prompt() {
    let server = Server::new("");
    let biases = json!([[byte_token(b'a'), 300], [byte_token(b'b'), 200], [byte_token(b'c'), 100]]);
    for penalty in ["frequency_penalty", "presence_penalty"] {
        let body = json!({"prompt": "a", "logit_bias": biases, penalty: 500, "repeat_last_n": 1, "temperature": 0, "max_tokens": 3});
        assert_eq!(server.ask(COMPLETIONS, &body)["choices"][0]["text"], "abc");
        assert_eq!(server.ask("/completion", &body)["content"], "bab");
    }
    let body =
        json!({"prompt": "a", "logit_bias": biases, "repeat_penalty": 10, "temperature": 0, "max_tokens": 1});
    assert_eq!(server.ask(COMPLETIONS, &body)["choices"][0]["text"], "b");
}

#[test]
fn token_lists_and_the_minimum_length_act() {
    let server = Server::new("");
    let [a, b, c] = [b'a', b'b', b'c'].map(byte_token);
    let body = with(&saying([a, b, c]), json!({"prompt": "x", "max_tokens": 5}));
    for (fields, text, reason) in [
        (json!({"stop_token_ids": [], "allowed_token_ids": [], "min_tokens": 0}), "abc", "stop"),
        (json!({"stop_token_ids": [b]}), "a", "stop"),
        (json!({"stop_token_ids": [b], "min_tokens": 2}), "ac", "stop"),
        (json!({"allowed_token_ids": [c]}), "ccccc", "length"),
    ] {
        let choice = server.ask(COMPLETIONS, &with(&body, fields.clone()))["choices"][0].take();
        assert_eq!([&choice["text"], &choice["finish_reason"]], [text, reason], "{fields}");
    }
    for (field, value) in
        [("stop_token_ids", json!([9999])), ("allowed_token_ids", json!([null])), ("min_tokens", json!(6))]
    {
        let reply = server.post(COMPLETIONS, &with(&body, json!({field: value})));
        assert!(reply.status == 400 && reply.body.contains(field), "{}", reply.body);
    }
}

#[test]
fn a_context_shift_keeps_the_system_prompt_and_n_keep_and_is_reported() {
    let server = Server::new("-c 96 --context-shift --keep 3");
    // After several shifts, the context holds only what is kept and the repeated byte.
    let last_scores = |system: &str, question: &str, fields: &Value| {
        let messages = json!([{"role": "system", "content": system}, {"role": "user", "content": question}]);
        let body = with(&repeating(b'a', 200), json!({"messages": messages, "logprobs": true}));
        let reply = server.ask(CHAT, &with(&body, fields.clone()));
        reply["choices"][0]["logprobs"]["content"][199]["logprob"].as_f64().unwrap()
    };
    for (fields, keeps_question) in [(json!({}), false), (json!({"n_keep": -1}), true)] {
        let first = last_scores("rule", "why", &fields);
        assert_ne!(first, last_scores("rulz", "why", &fields));
        assert_eq!(first != last_scores("rule", "who", &fields), keeps_question);
    }

    let native = |prompt: &str, max_tokens, fields: Value| {
        let body = with(&repeating(b'a', max_tokens), json!({"prompt": prompt, "n_probs": 1}));
        let mut reply = server.ask("/completion", &with(&body, fields));
        (
            reply["completion_probabilities"][max_tokens - 1]["logprob"].as_f64().unwrap(),
            reply["truncated"].take(),
        )
    };
    let (score, truncated) = native("wxyz", 200, json!({}));
    assert_eq!([truncated, native("wxyz", 20, json!({})).1], [true, false]);
    assert_eq!(score, native("wxyq", 200, json!({})).0);
    assert_ne!(score, native("wxqz", 200, json!({})).0);
    assert_ne!(native("wxyz", 200, json!({"n_keep": 4})).0, native("wxyq", 200, json!({"n_keep": 4})).0);
}
