//! Guesses the next tokens, so that one step can check several.
//!
//! A guess is never output. Each token is drawn from the model's own logits by the request's own
//! sampler, and a right guess only means that the next token's logits are at hand already.

mod repetition;

use std::collections::HashMap;

use crate::api::RequestId;

const FIRST_LENGTH: usize = 3;

/// A sequence that has room for a draft of `room` tokens.
pub(crate) struct Wish<'a> {
    pub id: RequestId,
    pub tokens: &'a [u32],
    pub room: usize,
}

/// A source of drafts.
pub(crate) trait Proposer: Send {
    /// A draft for each wish, which may be empty.
    fn propose(&mut self, wishes: &[Wish<'_>]) -> Vec<Vec<u32>>;
}

/// Proposes what followed the latest tokens earlier in the sequence.
pub(crate) struct Ngrams;

impl Proposer for Ngrams {
    fn propose(&mut self, wishes: &[Wish<'_>]) -> Vec<Vec<u32>> {
        wishes.iter().map(|wish| repetition::draft(wish.tokens, wish.room)).collect()
    }
}

pub(crate) struct Drafter {
    proposer: Box<dyn Proposer>,
    max_tokens: usize,
    /// How long each request's next draft is to be.
    lengths: HashMap<RequestId, usize>,
}

impl Drafter {
    pub fn new(proposer: Box<dyn Proposer>, max_tokens: usize) -> Self {
        Self { proposer, max_tokens, lengths: HashMap::new() }
    }

    /// A draft for each wish, which may be empty.
    pub fn draft(&mut self, wishes: &mut [Wish<'_>]) -> Vec<Vec<u32>> {
        for wish in wishes.iter_mut() {
            wish.room = wish.room.min(self.lengths.get(&wish.id).copied().unwrap_or(FIRST_LENGTH));
            wish.room = wish.room.min(self.max_tokens);
        }
        self.proposer.propose(wishes)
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
