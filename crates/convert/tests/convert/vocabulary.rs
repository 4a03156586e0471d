use dacapo_gguf::{FromValue, Gguf};
use serde_json::json;

use crate::Checkpoint;

fn key<'a, T: FromValue<'a>>(model: &'a Gguf, name: &str) -> T {
    model.metadata().require(&format!("tokenizer.{name}")).unwrap()
}

/// The text and the type of one token.
fn token(model: &Gguf, id: usize) -> (&str, i32) {
    (key::<Vec<&str>>(model, "ggml.tokens")[id], key::<Vec<i32>>(model, "ggml.token_type")[id])
}

#[test]
fn tokens_get_their_types_and_fill_the_embedding_table() {
    let added = json!({
        "400": {"content": "<think>"}, "401": {"content": "<|tool|>"}, "416": {"content": "<image>", "special": true},
    });
    let model =
        Checkpoint::new().set("tokenizer_config.json", json!({"added_tokens_decoder": added})).convert();
    assert_eq!(key::<&str>(&model, "ggml.pre"), "llama-bpe");
    assert_eq!(key::<Vec<&str>>(&model, "ggml.tokens").len(), 416);
    let expected = [("<bos>", 3), ("!", 1), ("<think>", 4), ("<|tool|>", 3), ("[PAD415]", 5)];
    assert_eq!([2, 4, 400, 401, 415].map(|id| token(&model, id)), expected);
    assert!(key::<bool>(&model, "ggml.add_bos_token"));
}

#[test]
fn every_stop_token_gets_a_role() {
    let checkpoint = Checkpoint::new();
    checkpoint
        .set("tokenizer_config.json", json!({"eos_token": {"content": "<unk>"}, "add_bos_token": false}));
    let model = checkpoint.set("generation_config.json", json!({"eos_token_id": [7, 3, 999, 8]})).convert();
    assert_eq!(
        ["eos", "eot", "eom"].map(|role| key::<u32>(&model, &format!("ggml.{role}_token_id"))),
        [3, 7, 8]
    );
    assert!(!key::<bool>(&model, "ggml.add_bos_token"));
}

#[test]
fn the_template_is_found_wherever_it_is_kept() {
    let checkpoint = Checkpoint::new();
    let template = || key::<String>(&checkpoint.convert(), "chat_template");
    assert_eq!(template(), "{{ messages }}");

    let named = json!([{"name": "tool use", "template": "tools"}, {"name": "default", "template": "listed"}]);
    checkpoint.set("tokenizer_config.json", json!({"chat_template": named}));
    assert_eq!(template(), "listed");
    assert_eq!(key::<&str>(&checkpoint.convert(), "chat_template.tool_use"), "tools");

    checkpoint
        .remove("tokenizer_config.json")
        .write("chat_template.json", r#"{"chat_template": "processor"}"#);
    assert_eq!(template(), "processor");
    checkpoint.write("chat_template.jinja", "own file\n");
    assert_eq!(template(), "own file\n");
}

#[test]
fn the_files_of_a_python_tokenizer_will_do() {
    let checkpoint = Checkpoint::new();
    checkpoint
        .remove("tokenizer.json")
        .write("tokenizer_config.json", r#"{"tokenizer_class": "Qwen2Tokenizer"}"#);
    checkpoint
        .write("vocab.json", r##"{"#": 0, "a": 1, "#a": 2}"##)
        .write("merges.txt", "#version: 0.2\r\n# a\r\n");
    let model = checkpoint.convert();
    assert_eq!(key::<&str>(&model, "ggml.pre"), "qwen2");
    assert_eq!(key::<Vec<&str>>(&model, "ggml.merges"), ["# a"]);
    assert_eq!(token(&model, 2), ("#a", 1));
}

#[test]
fn merges_of_characters_become_scores() {
    let tokenizer = json!({
        "normalizer": {"normalizers": [{"type": "Prepend", "prepend": "▁"}]},
        "added_tokens": [{"id": 5, "content": "▁▁"}],
        "model": {
            "byte_fallback": true,
            "vocab": {"<0x0A>": 0, "▁": 1, "a": 2, "▁a": 3, "aa": 4},
            "merges": [["a", "a"], ["▁", "a"]],
        },
    });
    let model = Checkpoint::new().write("tokenizer.json", tokenizer.to_string()).convert();
    assert_eq!(key::<&str>(&model, "ggml.model"), "llama");
    assert_eq!(key::<Vec<f32>>(&model, "ggml.scores")[2..5], [-2.0, -1.0, 0.0]);
    assert_eq!([token(&model, 0), token(&model, 5)], [("<0x0A>", 6), ("  ", 4)]);
    assert!(key::<bool>(&model, "ggml.add_space_prefix"));
}

#[test]
fn files_saved_on_windows_convert_the_same() {
    let utf16 =
        |text: &str| Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes));
    let checkpoint = Checkpoint::new();
    checkpoint.write("config.json", utf16(&checkpoint.json("config.json").to_string()));
    let model = checkpoint.write("chat_template.jinja", utf16("é\r\nb")).convert();
    assert_eq!(model.metadata().get("tokenizer.chat_template").unwrap(), Some("é\nb"));
}

#[test]
fn a_sentencepiece_model_gives_pieces_scores_and_kinds() {
    // Two pieces, the second with the score -2 and the default kind; then a normalizer without a dummy prefix.
    let file = b"\x0a\x09\x0a\x05<unk>\x18\x02\x0a\x08\x0a\x01a\x15\x00\x00\x00\xc0\x1a\x02\x18\x00";
    let checkpoint = Checkpoint::new();
    checkpoint.remove("tokenizer.json").remove("tokenizer_config.json").write("tokenizer.model", file);
    let model = checkpoint.convert();
    assert_eq!([token(&model, 0), token(&model, 1)], [("<unk>", 2), ("a", 1)]);
    assert_eq!(key::<Vec<f32>>(&model, "ggml.scores")[..2], [0.0, -2.0]);
    assert!(!key::<bool>(&model, "ggml.add_space_prefix"));
    checkpoint.write("tokenizer.model", &file[..15]).assert_refused("truncated");
}

#[test]
fn suppressed_tokens_and_pooling_reach_the_file() {
    let checkpoint = Checkpoint::new();
    std::fs::create_dir(checkpoint.path("1_Pooling")).unwrap();
    checkpoint.set("generation_config.json", json!({"suppress_tokens": [7, 8]}));
    assert_eq!(key::<Vec<u32>>(&checkpoint.convert(), "ggml.suppress_tokens"), [7, 8]);
    let pooling = |config: &str| {
        let model = checkpoint.write("1_Pooling/config.json", config).convert();
        let stated = model.metadata().iter().find(|(key, _)| key.ends_with(".pooling_type"));
        stated.unwrap().1.to_string()
    };
    assert_eq!(pooling(r#"{"pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true}"#), "1");
    assert_eq!(pooling(r#"{"pooling_mode": "lasttoken"}"#), "3");
    checkpoint.write("1_Pooling/config.json", r#"{"pooling_mode": "max"}"#).assert_refused("max");
    checkpoint
        .write("modules.json", r#"[{"type": "sentence_transformers.models.Dense"}]"#)
        .assert_refused("Dense");
}
