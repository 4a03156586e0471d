use std::path::Path;
use std::sync::Arc;

use dacapo_gguf::Gguf;

use crate::error::{Error, Result};

/// A model's vocabulary. Clones share it.
///
/// ```
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/fixtures")).unwrap();
/// let tokenizer = dacapo::Tokenizer::open("llama.gguf")?;
/// let tokens = tokenizer.encode("a fugue");
/// assert_eq!(Some(tokens[0]), tokenizer.bos());
/// assert_eq!(tokenizer.decode(&tokens[1..]).trim_start(), "a fugue");
/// # Ok::<(), dacapo::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer(pub(crate) Arc<dacapo_text::Tokenizer>);

impl Tokenizer {
    /// Reads the tokenizer of a GGUF file, which need not have weights.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::from_gguf(&dacapo_models::normalise(&Gguf::open(path).map_err(Error::model)?))
    }

    pub(crate) fn from_gguf(file: &Gguf) -> Result<Self> {
        Ok(Self(Arc::new(dacapo_text::Tokenizer::from_gguf(file).map_err(Error::model)?)))
    }

    /// The tokens of a whole prompt. It starts with one BOS if the model wants that, whether or not
    /// the text spells it, and names such as `<|im_end|>` stand for their control tokens. In a
    /// [chat's prompt](crate::Turn::prompt), that holds only for the names that the template wrote.
    pub fn encode(&self, prompt: &str) -> Vec<u32> {
        self.0.encode_prompt(prompt)
    }

    /// The tokens of any bytes. `add_bos` starts with BOS if the model wants that, and `parse_special`
    /// reads names such as `<|im_end|>` as control tokens.
    pub fn encode_bytes(&self, bytes: &[u8], add_bos: bool, parse_special: bool) -> Vec<u32> {
        self.0.encode_bytes(bytes, add_bos, parse_special)
    }

    /// The joined text of tokens, control tokens included, with U+FFFD for broken characters.
    pub fn decode(&self, tokens: &[u32]) -> String {
        self.0.decode(tokens)
    }

    /// A token's bytes, which need not be whole characters. One outside the vocabulary has none.
    pub fn piece(&self, token: u32) -> &[u8] {
        self.0.piece(token)
    }

    /// The token that the model wants every text to start with, if it wants one.
    pub fn bos(&self) -> Option<u32> {
        self.0.bos().filter(|_| self.0.adds_bos())
    }

    /// The token that the model wants a text to end with before it is embedded, if it wants one.
    pub fn closing_token(&self) -> Option<u32> {
        self.0.eos().filter(|_| self.0.adds_eos())
    }
}

impl std::fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Tokenizer").field("tokens", &self.0.len()).finish_non_exhaustive()
    }
}
