//! Cutting text into the words that merges never cross.

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

use super::vocab::{Kind, Vocab};
use crate::{Error, Result};

// Each family's published pattern, without the `\s+(?!\S)|\s+` that ends them all.
const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+";
const LLAMA3: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+";
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+",
    r"|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+",
);

/// What a value of `tokenizer.ggml.pre` stands for.
pub(super) struct PreTokenizer {
    /// Pattern 0 is the family's, pattern 1 a run of whitespace.
    regex: Regex,
    isolates_digits: bool,
    /// Text is put in NFC first.
    pub composes: bool,
    /// A word that is a token skips the merges.
    pub keeps_whole_words: bool,
    /// The default for files that do not say.
    pub adds_bos: bool,
}

impl PreTokenizer {
    pub fn named(name: &str) -> Result<Self> {
        let plain = |pattern| Self {
            regex: Regex::new_many(&[pattern, r"\s+"]).expect("the built-in patterns are valid"),
            isolates_digits: false,
            composes: false,
            keeps_whole_words: false,
            adds_bos: false,
        };
        Ok(match name {
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "midm-2.0" => {
                Self { keeps_whole_words: true, adds_bos: true, ..plain(LLAMA3) }
            }
            "tekken" | "pixtral" => Self { keeps_whole_words: true, adds_bos: true, ..plain(TEKKEN) },
            "glm4" | "chatglm-bpe" => Self { keeps_whole_words: true, ..plain(LLAMA3) },
            "smaug-bpe" | "dbrx" => plain(LLAMA3),
            "qwen2" | "deepseek-r1-qwen" | "megrez" => Self { composes: true, ..plain(QWEN2) },
            "qwen35" => Self { composes: true, ..plain(QWEN35) },
            "gpt-2" | "default" | "phi-2" => plain(GPT2),
            "smollm" | "starcoder" | "refact" | "minerva-7b" => Self { isolates_digits: true, ..plain(GPT2) },
            _ => {
                return Err(Error::Vocabulary(format!(
                    "tokenizer.ggml.pre is {name:?}, a pre-tokenizer that this version does not know; \
                     use a file with llama-bpe, qwen2, qwen35, glm4, tekken, smollm or gpt-2"
                )));
            }
        })
    }

    pub fn split<'t>(&self, text: &'t str, mut word: impl FnMut(&'t str)) {
        let mut start = 0;
        if self.isolates_digits {
            for (at, digit) in text.match_indices(char::is_numeric) {
                self.split_by_pattern(&text[start..at], &mut word);
                word(digit);
                start = at + digit.len();
            }
        }
        self.split_by_pattern(&text[start..], &mut word);
    }

    fn split_by_pattern<'t>(&self, mut text: &'t str, word: &mut impl FnMut(&'t str)) {
        // Every character starts some alternative, so this ends only with the text.
        while let Some(found) = self.regex.search_half(&Input::new(text).anchored(Anchored::Yes)) {
            let mut end = found.offset();
            // The look-ahead, without backtracking: whitespace leaves its last character to what follows.
            let last = text.floor_char_boundary(end - 1);
            if found.pattern().as_usize() == 1 && end < text.len() && last > 0 {
                end = last;
            }
            word(&text[..end]);
            text = &text[end..];
        }
    }
}

/// SentencePiece has no words, but text can be cut between two bytes that are neighbours in no token.
pub(super) struct Seams {
    joined: Vec<[bool; 256]>,
}

impl Seams {
    pub fn new(vocab: &Vocab) -> Self {
        let mut joined = vec![[false; 256]; 256];
        for (_, _, piece) in vocab.iter().filter(|(_, kind, _)| *kind != Kind::Control) {
            for pair in piece.windows(2) {
                joined[usize::from(pair[0])][usize::from(pair[1])] = true;
            }
        }
        Self { joined }
    }

    pub fn split<'t>(&self, text: &'t str, mut word: impl FnMut(&'t str)) {
        let bytes = text.as_bytes();
        let mut start = 0;
        for (at, _) in text.char_indices().skip(1) {
            if !self.joined[usize::from(bytes[at - 1])][usize::from(bytes[at])] {
                word(&text[start..at]);
                start = at;
            }
        }
        word(&text[start..]);
    }
}
