use std::fs;

use dacapo_convert::{INDEX_FILE, OutType};
use dacapo_gguf::{BlockType, Tensor};
use serde_json::{Value, json};

use crate::{Checkpoint, SHARDS, named};

#[test]
fn a_missing_or_broken_file_is_named() {
    Checkpoint::new().remove("config.json").assert_refused("has no config.json");
    Checkpoint::new().write("config.json", "{").assert_refused("config.json: EOF");
    Checkpoint::new().remove("tokenizer.json").assert_refused("has no tokenizer.json");
    Checkpoint::new()
        .remove("tokenizer.json")
        .write("tokenizer.model", "text")
        .assert_refused("SentencePiece");
    Checkpoint::new().remove(SHARDS[1]).assert_refused(SHARDS[1]);
    Checkpoint::new().remove(SHARDS[0]).remove(SHARDS[1]).remove(INDEX_FILE).assert_refused("has no weights");
    Checkpoint::new()
        .write(SHARDS[0], "version https://git-lfs.github.com/spec/v1")
        .assert_refused("git lfs pull");
    Checkpoint::new()
        .set(INDEX_FILE, json!({"weight_map": {"a": "../b"}}))
        .assert_refused("\"../b\", which is missing");

    let checkpoint = Checkpoint::new();
    let whole = fs::read(checkpoint.path(SHARDS[1])).unwrap();
    for len in [0, 100, whole.len() - 1] {
        checkpoint.write(SHARDS[1], &whole[..len]).assert_refused("00002.safetensors: it is truncated");
    }
}

#[test]
fn what_gguf_cannot_state_is_refused_rather_than_dropped() {
    for (keys, words) in [
        (json!({"model_type": "zebrafinch"}), "type \"zebrafinch\"; choose one of type llama"),
        (json!({"quantization_config": {"bits": 4}}), "already quantized"),
        (json!({"hidden_act": "relu"}), "hidden_act is \"relu\""),
        (json!({"rope_scaling": {"type": "longrope"}}), "\"longrope\" rope scaling"),
        (
            json!({"model_type": "qwen2", "use_sliding_window": true, "sliding_window": 8}),
            "use_sliding_window",
        ),
    ] {
        Checkpoint::new().set("config.json", keys).assert_refused(words);
    }
    Checkpoint::new().set("tokenizer.json", json!({"model": {"type": "Unigram"}})).assert_refused("Unigram");
    let pre_tokenizer = json!({"pretokenizers": [{"type": "Punctuation"}, {"type": "ByteLevel"}]});
    Checkpoint::new()
        .set("tokenizer.json", json!({"pre_tokenizer": pre_tokenizer}))
        .assert_refused("Punctuation");
}

#[test]
fn a_configuration_that_does_not_fit_the_tensors_is_refused() {
    for (keys, words) in [
        (json!({"num_hidden_layers": 2}), "no tensor model.layers.1.self_attn.q_proj.weight"),
        (json!({"num_hidden_layers": 1_000_000}), "the limits are 1 and 4096"),
        (json!({"num_attention_heads": 3}), "q_proj.weight has the shape [64, 32], but should have [96, 32]"),
        (json!({"hidden_size": "wide"}), "cannot use hidden_size of config.json"),
        (json!({"tie_word_embeddings": false}), "lm_head.weight"),
    ] {
        Checkpoint::new().set("config.json", keys).assert_refused(words);
    }
    let extra = Tensor::from_f32("model.layers.0.mlp.extra.weight", [1], BlockType::F16, &[1.0]);
    Checkpoint::new().edit_tensors(|tensors| tensors.push(extra)).assert_refused("extra.weight has no place");
}

#[test]
fn no_value_of_any_key_causes_a_panic() {
    let checkpoint = Checkpoint::new();
    let original = checkpoint.json("config.json");
    let values =
        [Value::Null, json!(0), json!(1), json!(-1), json!(1 << 20), json!(u64::MAX), json!([]), json!({})];
    let mut refused = 0;
    for key in original.as_object().unwrap().keys() {
        for value in &values {
            checkpoint.write("config.json", original.to_string()).set("config.json", json!({key: value}));
            refused += usize::from(checkpoint.convert_to(OutType::F16).is_err());
        }
    }
    assert!(refused > 50, "{refused}");
}

#[test]
fn a_weight_that_would_not_be_finite_is_refused() {
    let with_weight = |value| {
        let checkpoint = Checkpoint::new();
        checkpoint.edit_tensors(|tensors| {
            let up = named(tensors, "up_proj.weight");
            *up = Tensor::from_f32(&up.name, [32, 32], BlockType::F32, &[value; 1024]);
        });
        checkpoint
    };
    with_weight(f32::NAN).assert_refused("up_proj.weight has a weight of NaN");
    with_weight(-1e5).assert_refused("too large for f16; use --outtype bf16");
    assert!(with_weight(-1e5).convert_to(OutType::BF16).is_ok());
}

#[test]
fn files_past_a_limit_are_refused() {
    let checkpoint = Checkpoint::new();
    checkpoint.remove("tokenizer.json").write("tokenizer.model", b"\n\0".repeat((1 << 22) + 1));
    checkpoint.assert_refused("more than 4194304 tokens");
    checkpoint.write(SHARDS[0], u64::MAX.to_le_bytes()).assert_refused("header too large");
    checkpoint.write("config.json", "{\"a\":".repeat(200)).assert_refused("recursion limit");
    fs::File::create(checkpoint.path("config.json")).unwrap().set_len(300 << 20).unwrap();
    checkpoint.assert_refused("limit of 256 MiB");
}
