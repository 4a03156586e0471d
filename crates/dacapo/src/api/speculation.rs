//! The options of speculative decoding.

use crate::error::{Error, Result};
use crate::model::Model;

/// With the token before them, they fill a GPU's plan for eight.
const DEFAULT_TOKENS: usize = 7;
const MAX_TOKENS: usize = 64;

/// Where [speculative decoding](crate::SessionOptions::speculation) gets its drafts.
///
/// ```
/// use dacapo::{SessionOptions, Speculation};
///
/// let options = SessionOptions::new().speculation(Speculation::ngrams().max_tokens(15));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Speculation {
    pub(crate) model: Option<Model>,
    pub(crate) max_tokens: usize,
}

impl Speculation {
    /// Where the latest tokens occur earlier in the prompt or the answer, drafts what followed there.
    pub fn ngrams() -> Self {
        Self { model: None, max_tokens: DEFAULT_TOKENS }
    }

    /// Drafts with a smaller model of the same vocabulary. It gets a cache of its own, which a
    /// [`Layout`](crate::Layout) does not count.
    pub fn model(model: Model) -> Self {
        Self { model: Some(model), max_tokens: DEFAULT_TOKENS }
    }

    /// The longest draft, up to 64 tokens; 7 by default. Drafts shorten while they are rejected.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        match self.max_tokens {
            1..=MAX_TOKENS => Ok(()),
            tokens => Err(Error::Invalid(format!(
                "the longest draft (--spec-draft-n-max) is {tokens}, but must be from 1 to {MAX_TOKENS}"
            ))),
        }
    }
}

impl PartialEq for Speculation {
    fn eq(&self, other: &Self) -> bool {
        let identity =
            |it: &Self| (it.model.as_ref().map(|model| std::ptr::from_ref(model.info())), it.max_tokens);
        identity(self) == identity(other)
    }
}

impl Eq for Speculation {}
