//! Guesses the next tokens, so that one step can check several.
//!
//! A guess is never output. Each token is drawn from the model's own logits by the request's own
//! sampler, and a right guess only means that the next token's logits are at hand already.

mod draft_model;
mod repetition;

use std::collections::HashMap;

use draft_model::DraftModel;

use crate::{Error, Layout, Model, RequestId, Result};

/// With the token before them, they fill a GPU's plan for eight.
const DEFAULT_TOKENS: usize = 7;
const MAX_TOKENS: usize = 64;
const FIRST_LENGTH: usize = 3;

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
    model: Option<Model>,
    pub(crate) max_tokens: usize,
}

impl Speculation {
    /// Where the latest tokens occur earlier in the prompt or the answer, drafts what followed there.
    pub fn ngrams() -> Self {
        Self { model: None, max_tokens: DEFAULT_TOKENS }
    }

    /// Drafts with a smaller model of the same vocabulary. It gets a cache of its own, which a
    /// [`Layout`] does not count.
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

/// A sequence that has room for a draft of `room` tokens.
pub(crate) struct Wish<'a> {
    pub id: RequestId,
    pub tokens: &'a [u32],
    pub room: usize,
}

pub(crate) struct Drafter {
    model: Option<Box<DraftModel>>,
    max_tokens: usize,
    /// How long each request's next draft is to be.
    lengths: HashMap<RequestId, usize>,
}

impl Drafter {
    /// `layout` is about what the session of `target` will have.
    pub fn new(speculation: &Speculation, target: &Model, layout: &Layout) -> Result<Self> {
        let start = |model| DraftModel::new(model, target, layout).map(Box::new);
        let model = speculation.model.as_ref().map(start).transpose()?;
        Ok(Self { model, max_tokens: speculation.max_tokens, lengths: HashMap::new() })
    }

    /// A draft for each wish, which may be empty.
    pub fn draft(&mut self, wishes: &mut [Wish<'_>]) -> Vec<Vec<u32>> {
        for wish in wishes.iter_mut() {
            wish.room = wish.room.min(self.lengths.get(&wish.id).copied().unwrap_or(FIRST_LENGTH));
            wish.room = wish.room.min(self.max_tokens);
        }
        match &mut self.model {
            Some(model) => model.draft(wishes),
            None => wishes.iter().map(|wish| repetition::draft(wish.tokens, wish.room)).collect(),
        }
    }

    /// Lengthens a request's drafts quickly while they hold, and shortens them slowly otherwise.
    pub fn judge(&mut self, id: RequestId, drafted: usize, accepted: usize) {
        let length = self.lengths.entry(id).or_insert(FIRST_LENGTH);
        *length = if accepted == drafted { *length + 2 } else { *length - 1 }.clamp(1, self.max_tokens);
    }

    pub fn forget(&mut self, id: RequestId) {
        self.lengths.remove(&id);
    }
}
