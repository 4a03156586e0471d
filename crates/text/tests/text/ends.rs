//! The tokens that end generation.

use dacapo_gguf::Value;
use dacapo_text::Tokenizer;

use crate::tokenizer::classic_sentencepiece;

/// The ends among `names`, which follow `<unk>`, `<s>` and an EOS as normal tokens from id 3 on.
fn ends(names: &str, keys: &[(&str, Value)]) -> String {
    let mut metadata = classic_sentencepiece();
    metadata.remove("tokenizer.ggml.token_type");
    metadata.remove("tokenizer.ggml.scores");
    let tokens: Vec<_> = ["<unk>", "<s>", "<stop>"].into_iter().chain(names.split(' ')).collect();
    metadata.insert("tokenizer.ggml.tokens", tokens.clone());
    for (key, value) in keys {
        metadata.insert(format!("tokenizer.ggml.{key}"), value.clone());
    }
    let tokenizer = Tokenizer::from_metadata(&metadata).unwrap();
    let [2, others @ ..] = tokenizer.end_of_generation() else { panic!("EOS comes first") };
    Vec::from_iter(others.iter().map(|&id| tokens[id as usize])).join(" ")
}

#[test]
fn ends_of_turns_and_of_infills_are_known_by_name() {
    let names =
        "<|end|> </s> <EOT> [EOT] <｜end▁of▁sentence｜> <|im_end|> <|fim_pad|> <|repo_name|> <|file_sep|>";
    assert_eq!(ends(&format!("<|im_start|> <|fim_prefix|> {names} <|fim_middle|>"), &[]), names);
}

#[test]
fn keys_name_further_ends() {
    assert_eq!(ends("a b c", &[("eot_token_id", 4_u32.into()), ("fim_sep_token_id", 5_u32.into())]), "b c");
    assert_eq!(ends("a <PAD>", &[("fim_pad_token_id", 3_u32.into())]), "a");
    assert_eq!(ends("a b", &[("eos_token_ids", vec![2_i32, 4, -1, 99].into())]), "b");
}

#[test]
fn some_vocabularies_use_those_names_within_a_turn() {
    assert_eq!(ends("<|end|> <|return|> <|call|>", &[]), "<|return|> <|call|>");
    assert_eq!(ends("<|end|> <|calls|> <|flush|>", &[]), "<|calls|> <|flush|>");
    assert_eq!(ends("</s> <|tool_response>", &[]), "<|tool_response>");
    assert_eq!(ends("</s> </table> <end_of_turn>", &[]), "<end_of_turn>");
}
