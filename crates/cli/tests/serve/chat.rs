//! `/v1/chat/completions`.

use serde_json::{Value, json};

use crate::model::{Model, byte_token, saying};
use crate::{CHAT, Server, hello, joined, with};

fn greeter() -> (Server, Value) {
    let model = Model { words: &["Good", " day", " to", " you"], ..Model::default() };
    (Server::of(model, "-a tiny"), hello(model.script()))
}

#[test]
fn a_reply_has_openais_shape_and_llama_servers_timings() {
    let (server, body) = greeter();
    let reply = server.ask(CHAT, &with(&body, json!({"a_field_of_the_future": [1], "stop": null})));
    assert_eq!((&reply["object"], &reply["model"]), (&json!("chat.completion"), &json!("tiny")));
    let message = json!({"role": "assistant", "content": "Good day to you"});
    assert_eq!(
        reply["choices"],
        json!([{"index": 0, "finish_reason": "stop", "message": message, "logprobs": null}])
    );
    let usage = |cached| {
        let details = json!({"cached_tokens": cached});
        json!({"prompt_tokens": 23, "completion_tokens": 5, "total_tokens": 28, "prompt_tokens_details": details})
    };
    assert_eq!(reply["usage"], usage(0));
    assert_eq!(server.ask(CHAT, &with(&body, json!({"cache_prompt": false})))["usage"], usage(0));

    let again = server.ask(CHAT, &body);
    assert_eq!(again["usage"], usage(16));
    let timing = |name: &str| again["timings"][name].as_f64().unwrap();
    assert_eq!(["cache_n", "prompt_n", "predicted_n"].map(timing), [16.0, 7.0, 5.0]);
    for name in ["prompt_ms", "predicted_ms", "prompt_per_second", "predicted_per_second"] {
        assert!(timing(name) > 0.0, "{name}");
    }
}

#[test]
fn a_stream_is_role_deltas_finish_usage_and_done_under_one_id() {
    let (server, body) = greeter();
    let events = server.stream(CHAT, &with(&body, json!({"stream_options": {"include_usage": true}})));
    let [role, deltas @ .., finish, usage, done] = &events[..] else { panic!("{events:?}") };
    assert_eq!(role["choices"][0]["delta"]["role"], "assistant");
    assert_eq!((deltas.len(), &*joined(deltas, "/choices/0/delta/content")), (4, "Good day to you"));
    assert_eq!(joined(&events, "/choices/0/finish_reason"), "stop");
    assert_eq!(finish["choices"][0]["finish_reason"], "stop");
    assert_eq!((&usage["choices"], &usage["usage"]["completion_tokens"]), (&json!([]), &json!(5)));
    assert_eq!(done, "[DONE]");
    assert_eq!(joined(&events, "/id"), role["id"].as_str().unwrap().repeat(7));
    assert!(server.stream(CHAT, &body).iter().all(|event| event["usage"].is_null()));
}

#[test]
fn stop_strings_never_show_and_text_withheld_for_one_is_not_lost() {
    let (server, body) = greeter();
    for (fields, text, reason) in [
        (json!({"stop": "ay t"}), "Good d", "stop"),
        (json!({"stop": ["never", "you"]}), "Good day to ", "stop"),
        (json!({"stop": "day to me", "max_tokens": 3}), "Good day to", "length"),
        (json!({"max_completion_tokens": 1}), "Good", "length"),
    ] {
        let body = with(&body, fields);
        let (choice, events) = (&server.ask(CHAT, &body)["choices"][0], server.stream(CHAT, &body));
        assert_eq!([&choice["message"]["content"], &choice["finish_reason"]], [text, reason]);
        let streamed =
            ["delta/content", "finish_reason"].map(|at| joined(&events, &format!("/choices/0/{at}")));
        assert_eq!(streamed, [text, reason]);
    }
}

#[test]
fn streams_carry_whole_characters_and_logprobs_carry_their_bytes() {
    let server = Server::new("");
    let body =
        with(&hello(saying("é🎵".bytes().map(byte_token))), json!({"logprobs": true, "top_logprobs": 3}));
    let events = server.stream(CHAT, &body);
    let deltas = events.iter().filter_map(|event| event.pointer("/choices/0/delta/content"));
    assert_eq!(Vec::from_iter(deltas), ["", "é", "🎵"]);

    let whole = server.ask(CHAT, &body)["choices"][0]["logprobs"]["content"].take();
    let streamed = events.iter().filter_map(|event| event.pointer("/choices/0/logprobs/content")?.as_array());
    assert_eq!(whole, streamed.flatten().cloned().collect::<Value>());
    for (token, byte) in whole.as_array().unwrap().iter().zip("é🎵".bytes()) {
        assert_eq!(token["bytes"], json!([byte]));
        let top = token["top_logprobs"].as_array().unwrap();
        // They are the model's own, from before the bias made this token certain.
        assert!(top.len() == 3 && token["logprob"].as_f64() < top[0]["logprob"].as_f64(), "{token}");
    }
}

#[test]
fn several_choices_differ_repeat_with_their_seed_and_are_all_counted() {
    let server = Server::new("");
    let body = hello(json!({"n": 2, "seed": 5, "max_tokens": 12, "ignore_eos": true, "temperature": 2}));
    let reply = server.ask(CHAT, &body);
    assert_ne!(reply["choices"][0]["message"], reply["choices"][1]["message"]);
    assert_eq!([&reply["usage"]["prompt_tokens"], &reply["usage"]["completion_tokens"]], [23, 24]);
    let mut events = server.stream(CHAT, &body);
    events.retain(|event| event["choices"][0]["index"] == 1);
    assert_eq!(joined(&events, "/choices/0/delta/content"), reply["choices"][1]["message"]["content"]);
}

#[test]
fn the_template_gets_arguments_as_a_map_one_system_message_and_its_variables() {
    let template = "{# tools <tool_call> #}{{ enable_thinking }} {{ mood }}\
        {% for m in messages %}[{{ m.role }}]{{ m.content }}\
        {% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}";
    let server = Server::of(Model { template, ..Model::default() }, "--reasoning off");
    let function = json!({"name": "weather", "arguments": r#"{"city": "Oslo"}"#});
    let body = json!({"chat_template_kwargs": {"mood": "calm"}, "messages": [
        {"role": "system", "content": "A"},
        {"role": "developer", "content": "B"},
        {"role": "user", "content": [{"type": "text", "text": "C"}]},
        {"role": "assistant", "content": null, "tool_calls": [{"id": "1", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "1", "content": "D"},
    ]});
    let prompt = server.ask("/apply-template", &body)["prompt"].take();
    assert_eq!(prompt, "False calm[system]A\n\nB[user]C[assistant]Oslo[tool]D");
}

#[test]
fn wrong_values_get_a_400_that_names_the_field_before_any_stream_starts() {
    let server = Server::new("");
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    for (field, value) in [
        ("messages", json!([])),
        ("messages", json!(null)),
        ("messages", json!([{"role": "robot", "content": "Hi"}])),
        ("messages", image),
        ("temperature", json!("hot")),
        ("temperature", json!(-1)),
        ("top_p", json!(7)),
        ("top_k", json!(1.5)),
        ("min_p", json!(2)),
        ("presence_penalty", json!(1e40)),
        ("max_tokens", json!(-2)),
        ("n", json!(0)),
        ("n", json!(1000)),
        ("seed", json!("x")),
        ("stop", json!([1])),
        ("stop", json!("x".repeat(2000))),
        ("logit_bias", json!({"99999": 1})),
        ("logprobs", json!(3)),
        ("top_logprobs", json!(3)),
        ("stream_options", json!(true)),
        ("cache_prompt", json!("no")),
        ("chat_template_kwargs", json!([])),
        ("tools", json!([{"type": "function"}])),
        ("tool_choice", json!("maybe")),
        ("tool_choice", json!("required")),
        ("response_format", json!({"type": "yaml"})),
    ] {
        server.post(CHAT, &hello(json!({field: value, "stream": true}))).invalid(field);
    }
    for body in ["", "{", "[]", "{\"messages\": \"\\ud800\"}"] {
        server.connect().send("POST", CHAT, &[], body).reply().invalid("JSON");
    }
}
