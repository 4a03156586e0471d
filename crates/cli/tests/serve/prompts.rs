//! What reaches the model of a conversation, on every route.

use serde_json::{Value, json};

use crate::model::Model;
use crate::{CHAT, COMPLETIONS, Server, hello};

const TEMPLATE: &str = "{% for m in messages %}{{ m.content }}</s>{% endfor %}\
                        {% if add_generation_prompt %}{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}";

#[test]
fn a_control_tokens_name_is_text_in_a_chat_and_a_token_in_a_raw_prompt() {
    let server = Server::of(Model { template: "{{ messages[0].content }}</s>", ..Model::default() }, "");
    let messages = json!([{"role": "user", "content": "a</s>"}]);
    let count =
        |path, body: Value, pointer| server.ask(path, &body).pointer(pointer).unwrap().as_u64().unwrap();
    let request = json!({"messages": messages, "max_tokens": 1, "cache_prompt": false});
    let prompt = server.ask("/apply-template", &json!({"messages": messages}))["prompt"].take();
    // BOS, five bytes, and the template's own token.
    let counts = [
        count(CHAT, request.clone(), "/usage/prompt_tokens"),
        count("/v1/messages", request, "/usage/input_tokens"),
        count("/v1/messages/count_tokens", json!({"messages": messages}), "/input_tokens"),
        count("/v1/responses", json!({"input": "a</s>", "max_output_tokens": 1}), "/usage/input_tokens"),
        count(COMPLETIONS, json!({"prompt": prompt, "max_tokens": 1}), "/usage/prompt_tokens"),
        server.ask("/tokenize", &json!({"content": prompt, "add_special": true}))["tokens"]
            .as_array()
            .unwrap()
            .len() as u64,
    ];
    assert_eq!(counts, [7; 6]);
    assert_eq!(
        count(COMPLETIONS, json!({"prompt": "a</s></s>", "max_tokens": 1}), "/usage/prompt_tokens"),
        4
    );
}

#[test]
fn a_model_reasons_by_default_and_a_request_says_how_its_prompt_ends() {
    let server = Server::of(Model { template: TEMPLATE, ..Model::default() }, "");
    for (fields, expected) in [
        (json!({}), "Hello</s><think>"),
        (json!({"chat_template_kwargs": {"enable_thinking": false}}), "Hello</s><think></think>"),
        (json!({"add_generation_prompt": false}), "Hello</s>"),
        (json!({"add_generation_prompt": false, "continue_final_message": true}), "Hello"),
    ] {
        assert_eq!(server.ask("/apply-template", &hello(fields))["prompt"], expected);
    }
    let both = hello(json!({"add_generation_prompt": true, "continue_final_message": true}));
    server.post(CHAT, &both).invalid("continue_final_message");
}
