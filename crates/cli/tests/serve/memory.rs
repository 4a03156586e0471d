//! One request cannot take the memory that the others need.
#![cfg(target_os = "linux")]

use serde_json::json;

use crate::{CHAT, COMPLETIONS, Server, hello, with};

fn peak_mib(server: &Server) -> usize {
    server.memory_kib("VmHWM") >> 10
}

#[test]
fn a_field_with_millions_of_values_is_skipped_if_ignored_and_refused_if_read() {
    let server = Server::new("");
    let idle = peak_mib(&server);
    let send =
        |fields: &str| server.connect().send("POST", CHAT, &[], &format!("{{\"max_tokens\": 1, {fields}}}"));
    let message = r#"{"role":"user","content":"a"}"#;
    for item in ["0,", "[],", "{\"a\":1},"] {
        let padding = item.repeat(30_000_000 / item.len());
        send(&format!("\"messages\": [{message}], \"padding\": [{padding}0]")).reply().ok();
    }
    let many = format!("\"messages\": [{}{message}]", format!("{message},").repeat(1_100_000));
    for client in [send(&many), send(&many)] {
        client.reply().error(413, "invalid_request_error", "messages is too large");
    }
    assert!(peak_mib(&server) < idle + 200, "{} MiB", peak_mib(&server));

    let ids = server.ask("/detokenize", &json!({"tokens": vec![100; 1 << 20]}));
    assert_eq!(ids["content"].as_str().unwrap().len(), 1 << 20);
}

#[test]
fn strings_that_would_swell_are_refused_first() {
    let server = Server::new("");
    let idle = peak_mib(&server);
    let calling = |arguments: String, count| {
        let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}});
        json!({"messages": [{"role": "assistant", "tool_calls": vec![call; count]}]})
    };
    let brackets = "<".repeat(15_000_000);
    for (body, cause) in [
        (calling(format!("{{\"a\": [{}0]}}", "0,".repeat(7_000_000)), 1), "JSON values"),
        (calling(format!("{{\"a\": [{}", "{},".repeat(50_000)), 100), "JSON values"),
        (json!({"messages": [{"role": "user", "content": brackets}]}), "< and ["),
        (hello(json!({"chat_template_kwargs": {"a": brackets}})), "< and ["),
    ] {
        server.post(CHAT, &body).invalid(cause);
    }
    assert!(peak_mib(&server) < idle + 200, "{} MiB", peak_mib(&server));
    // Commas within a string are no values.
    server.ask("/apply-template", &calling(json!({"a": "\",".repeat(600_000)}).to_string(), 1));
}

#[test]
fn a_reply_with_many_log_probabilities_takes_less_memory_than_its_text() {
    let server = Server::new("-c 8192");
    let fields =
        json!({"n": 32, "max_tokens": 200, "ignore_eos": true, "logprobs": true, "top_logprobs": 100});
    server.ask(CHAT, &hello(with(&fields, json!({"max_tokens": 2}))));
    let idle = peak_mib(&server);
    let reply = server.post(CHAT, &hello(fields.clone()));
    assert_eq!(reply.body.matches("\"logprob\":").count(), 32 * 200 * 101);
    assert!(peak_mib(&server) < idle + (reply.body.len() >> 20), "{idle} MiB, then {}", peak_mib(&server));

    server
        .post(CHAT, &hello(with(&fields, json!({"n": 128, "max_tokens": 2000}))))
        .invalid("log-probabilities");
    let echoed =
        json!({"prompt": "a".repeat(2000), "echo": true, "logprobs": 100, "n": 128, "max_tokens": 0});
    server.post(COMPLETIONS, &echoed).invalid("log-probabilities");
}

#[test]
fn long_lists_are_not_copied_for_a_thousand_sequences() {
    let server = Server::new("");
    let body =
        |prompts| json!({"prompt": vec!["a"; prompts], "stop": vec!["z".repeat(1024); 256], "max_tokens": 1});
    server.ask(COMPLETIONS, &body(2));
    server.post(COMPLETIONS, &body(1050)).invalid("256 MiB");
}
