//! Speculative decoding: proposes drafts of the next tokens, which one step then verifies.
//!
//! A draft is never output. Each token is sampled from the target model's logits by the request's own
//! sampler. If it equals the drafted token, that one is accepted, and the next logits are already there.

mod ngram;

use std::collections::HashMap;

use crate::api::RequestId;

const FIRST_LENGTH: usize = 3;

/// Asks for a draft that continues `tokens`.
pub(crate) struct DraftRequest<'a> {
    pub id: RequestId,
    pub tokens: &'a [u32],
    pub max_tokens: usize,
}

/// A source of drafts.
pub(crate) trait Proposer: Send {
    /// A draft for each request, which may be empty.
    fn propose(&mut self, requests: &[DraftRequest<'_>]) -> Vec<Vec<u32>>;
}

/// Proposes what followed the latest tokens earlier in the sequence.
pub(crate) struct Ngrams;

impl Proposer for Ngrams {
    fn propose(&mut self, requests: &[DraftRequest<'_>]) -> Vec<Vec<u32>> {
        requests.iter().map(|request| ngram::draft(request.tokens, request.max_tokens)).collect()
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

    /// A draft for each request, which may be empty.
    pub fn draft(&mut self, requests: &mut [DraftRequest<'_>]) -> Vec<Vec<u32>> {
        for request in requests.iter_mut() {
            request.max_tokens =
                request.max_tokens.min(self.lengths.get(&request.id).copied().unwrap_or(FIRST_LENGTH));
            request.max_tokens = request.max_tokens.min(self.max_tokens);
        }
        self.proposer.propose(requests)
    }

    /// Lengthens a request's drafts quickly while they are accepted, and shortens them slowly otherwise.
    pub fn record_acceptance(&mut self, id: RequestId, drafted: usize, accepted: usize) {
        let length = self.lengths.entry(id).or_insert(FIRST_LENGTH);
        *length = if accepted == drafted { *length + 2 } else { *length - 1 }.clamp(1, self.max_tokens);
    }

    pub fn forget(&mut self, id: RequestId) {
        self.lengths.remove(&id);
    }
}
