//! Any bytes, as a text file and through every kind of tokenizer, which must give them back.
#![no_main]

use std::sync::LazyLock;

use dacapo_text::{StreamDecoder, Tokenizer};

const KINDS: [&str; 8] = ["llama-bpe", "glm4", "gpt-2", "smollm", "qwen2", "qwen35", "gemma-spm", "gemma4"];
static TOKENIZERS: LazyLock<[Tokenizer; 8]> = LazyLock::new(|| KINDS.map(dacapo_fuzz::vocabulary));

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(text) = dacapo_gguf::decode_text(bytes) {
        assert!(!text.starts_with('\u{feff}'));
    }
    let index = bytes.len() % KINDS.len();
    let tokenizer = &TOKENIZERS[index];
    let ids = tokenizer.encode_bytes(bytes, false, bytes.len() & 8 == 0);
    let pieces = || ids.iter().map(|&id| tokenizer.piece(id));

    // The last four kinds change some characters: they compose them, or read a mark as a space.
    // Any kind drops the character that escapes a special token's name.
    let has_escape = String::from_utf8_lossy(bytes).contains('\u{fdd0}');
    if index < 4 && !has_escape || bytes.is_ascii() {
        assert_eq!(pieces().collect::<Vec<_>>().concat(), bytes);
    }
    let mut decoder = StreamDecoder::new();
    let streamed: String = pieces().map(|piece| decoder.push(piece)).collect();
    assert_eq!(streamed + &decoder.finish(), tokenizer.decode(&ids));
});
