//! A model's reply in every syntax, whose parts must not depend on how the text is cut.
#![no_main]

use std::sync::LazyLock;

use dacapo_text::{Conversation, Delta, ReplyParser};
use serde_json::json;

static PARSERS: LazyLock<Vec<ReplyParser>> = LazyLock::new(|| {
    let properties =
        json!({"n": {"type": "integer"}, "s": {"type": "string"}, "u": {"type": ["string", "null"]}});
    let functions =
        [json!({"name": "go_on"}), json!({"name": "go", "parameters": {"properties": properties}})];
    let conversation = Conversation {
        messages: vec![json!({"role": "user", "content": "Hi"})],
        tools: functions.map(|function| json!({"type": "function", "function": function})).into(),
        ..Conversation::default()
    };
    dacapo_fuzz::FORMATS.iter().map(|format| format.prepare(&conversation).unwrap().parser).collect()
});

/// With neighbours of one kind joined.
fn parts<'a>(mut parser: ReplyParser, pieces: impl Iterator<Item = &'a str>) -> Vec<Delta> {
    let mut deltas: Vec<Delta> = pieces.flat_map(|piece| parser.push(piece)).collect();
    deltas.extend(parser.finish());
    deltas.dedup_by(|next, last| match (last, next) {
        (Delta::Reasoning(last), Delta::Reasoning(next))
        | (Delta::Content(last), Delta::Content(next))
        | (Delta::Arguments(last), Delta::Arguments(next)) => {
            last.push_str(next);
            true
        }
        _ => false,
    });
    deltas
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    for parser in PARSERS.iter() {
        let whole = parts(parser.clone(), [&*text].into_iter());
        assert_eq!(parts(parser.clone(), text.split_inclusive(|_| true)), whole);
    }
});
