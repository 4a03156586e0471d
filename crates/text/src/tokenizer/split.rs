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

const DEEPSEEK3: &str = concat!(
    r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+",
);

// Some families first isolate the matches of these patterns, one pattern after another.
const DIGIT: &str = r"\p{N}";
const CJK: &str = r"[\u0800-\u9fa5\uac00-\ud7ff]+";
const CASED_WORD: &str = concat!(
    r"\s?[A-Za-z",
    r"\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373",
    r"\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481",
    r"\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf",
    r"\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d",
    r"\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4",
    r"\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107",
    r"\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f",
    r"\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d",
    r"\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17",
    r"\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb",
    r"\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943",
    r"]+",
);
const PUNCTUATION: &str = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+";
const DEEPSEEK_STAGES: &[&str] = &[r"[\r\n]", CASED_WORD, PUNCTUATION, r"\s+$", CJK, r"\p{N}+"];
const DEEPSEEK_CODER_STAGES: &[&str] = &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, DIGIT];
const DEEPSEEK3_STAGES: &[&str] = &[r"\p{N}{1,3}", r"[\u4e00-\u9fa5\u3040-\u30ff]+"];

const KNOWN: &str =
    "llama-bpe, qwen2, qwen35, glm4, tekken, smollm, gpt-2, deepseek-llm, deepseek-coder or deepseek-v3";

/// What a value of `tokenizer.ggml.pre` stands for.
pub(super) struct PreTokenizer {
    /// Each cuts the pieces of the one before at both ends of its matches.
    stages: Vec<Regex>,
    /// Cuts the pieces that the stages leave. Pattern 0 is the family's, pattern 1 a run of whitespace.
    words: Option<Regex>,
    /// Text is put in NFC first.
    pub composes: bool,
    /// A word that is a token skips the merges.
    pub keeps_whole_words: bool,
    /// The default for files that do not say.
    pub adds_bos: bool,
}

impl PreTokenizer {
    /// For a file that names none. GPT-2's cannot be right if a token, such as `_x`, spans two of its words.
    pub fn unnamed(vocab: &Vocab) -> Result<Self> {
        let spans_words = |piece: &[u8]| match *piece {
            [first, second] => first.is_ascii_punctuation() && first != b'\'' && second.is_ascii_alphabetic(),
            _ => false,
        };
        if vocab.iter().any(|(_, kind, piece)| kind == Kind::Normal && spans_words(piece)) {
            return Err(Error::Vocabulary(format!(
                "tokenizer.ggml.pre names no pre-tokenizer, and the vocabulary does not fit GPT-2's; convert the \
                 model again, or pass --override-kv tokenizer.ggml.pre=str:NAME with {KNOWN}"
            )));
        }
        Self::named("gpt-2")
    }

    pub fn named(name: &str) -> Result<Self> {
        let compile = |patterns: &[&str]| Regex::new_many(patterns).expect("the built-in patterns are valid");
        let staged = |stages: &[&str], words: Option<&str>| Self {
            stages: stages.iter().map(|stage| compile(&[stage])).collect(),
            words: words.map(|pattern| compile(&[pattern, r"\s+"])),
            composes: false,
            keeps_whole_words: false,
            adds_bos: false,
        };
        let plain = |pattern| staged(&[], Some(pattern));
        Ok(match name {
            "llama-bpe" | "llama3" | "llama-v3" | "falcon3" | "midm-2.0" => {
                Self { keeps_whole_words: true, adds_bos: true, ..plain(LLAMA3) }
            }
            "tekken" | "pixtral" => Self { keeps_whole_words: true, adds_bos: true, ..plain(TEKKEN) },
            "glm4" | "chatglm-bpe" => Self { keeps_whole_words: true, ..plain(LLAMA3) },
            "smaug-bpe" | "dbrx" => plain(LLAMA3),
            "qwen2" | "deepseek-r1-qwen" | "megrez" => Self { composes: true, ..plain(QWEN2) },
            "qwen35" => Self { composes: true, ..plain(QWEN35) },
            "gpt-2" | "phi-2" => plain(GPT2),
            "smollm" | "starcoder" | "refact" | "minerva-7b" => staged(&[DIGIT], Some(GPT2)),
            "deepseek-llm" => staged(DEEPSEEK_STAGES, None),
            "deepseek-coder" => staged(DEEPSEEK_CODER_STAGES, None),
            "deepseek-v3" => staged(DEEPSEEK3_STAGES, Some(DEEPSEEK3)),
            _ => {
                return Err(Error::Vocabulary(format!(
                    "tokenizer.ggml.pre is {name:?}, a pre-tokenizer that this version does not know; \
                     use a file with {KNOWN}"
                )));
            }
        })
    }

    pub fn split<'t>(&self, text: &'t str, mut word: impl FnMut(&'t str)) {
        self.split_from(0, text, &mut word);
    }

    fn split_from<'t>(&self, stage: usize, text: &'t str, word: &mut impl FnMut(&'t str)) {
        match (self.stages.get(stage), &self.words) {
            _ if text.is_empty() => {}
            (Some(regex), _) => {
                let mut start = 0;
                for found in regex.find_iter(text) {
                    self.split_from(stage + 1, &text[start..found.start()], word);
                    self.split_from(stage + 1, &text[found.range()], word);
                    start = found.end();
                }
                self.split_from(stage + 1, &text[start..], word);
            }
            (None, Some(regex)) => split_words(regex, text, word),
            (None, None) => word(text),
        }
    }
}

fn split_words<'t>(regex: &Regex, mut text: &'t str, word: &mut impl FnMut(&'t str)) {
    let at_start = |text: &str| regex.search_half(&Input::new(text).anchored(Anchored::Yes));
    while !text.is_empty() {
        let end = match at_start(text) {
            Some(found) => {
                // In place of the look-ahead: a run of whitespace leaves its last character to the next word.
                let (end, last) = (found.offset(), text.floor_char_boundary(found.offset() - 1));
                if found.pattern().as_usize() == 1 && end < text.len() && last > 0 { last } else { end }
            }
            // Characters that start no match stay together.
            None => (text.char_indices().map(|(at, _)| at).find(|&at| at_start(&text[at..]).is_some()))
                .unwrap_or(text.len()),
        };
        word(&text[..end]);
        text = &text[end..];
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

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected words are those of Hugging Face's `tokenizers` with each family's patterns.
    #[test]
    fn deepseek_isolates_scripts_digits_and_punctuation() {
        let words = |name| {
            let mut words = Vec::new();
            PreTokenizer::named(name)
                .unwrap()
                .split("Étude no.12345:  長調 f(x)\0\0  \n", |word| words.push(word));
            words.join("|")
        };
        assert_eq!(words("deepseek-llm"), "É|tude| no|.|12345|:|  |長調| f|(|x|)|\0\0|  |\n");
        assert_eq!(words("deepseek-coder"), "Étude| no|.|1|2|3|4|5|:| | |長調| f|(|x|)|\0\0  |\n");
        assert_eq!(words("deepseek-v3"), "Étude| no|.|123|45|:|  |長調| f|(x|)|\0\0|  \n");
    }
}
