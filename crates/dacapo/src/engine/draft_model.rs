//! Drafts from a smaller model. Each is an ordinary greedy request to a session of its own, whose
//! prefix cache rolls it back to the last accepted page, whatever kind of layers it has.

use super::session::Session;
use super::speculation::{DraftRequest, Proposer};
use crate::api::{Event, Request, Sampling};

pub struct DraftModel {
    session: Session,
    /// The target's. The draft model's may be padded further.
    vocabulary: usize,
}

impl DraftModel {
    pub fn new(session: Session, vocabulary: usize) -> Self {
        Self { session, vocabulary }
    }
}

impl Proposer for DraftModel {
    /// A sequence that this model cannot continue, as one past its context, goes without a draft.
    fn propose(&mut self, requests: &[DraftRequest<'_>]) -> Vec<Vec<u32>> {
        let greedy = |request: &DraftRequest<'_>| {
            Request::new(request.tokens).sampling(Sampling::greedy()).max_tokens(request.max_tokens)
        };
        let ids: Vec<_> = requests.iter().map(|request| self.session.submit(greedy(request)).ok()).collect();
        let mut drafts = vec![Vec::new(); requests.len()];
        for event in self.session.events() {
            if let Event::Token { request, id, .. } = event
                && let Some(place) = ids.iter().position(|&known| known == Some(request))
            {
                drafts[place].push(id);
            }
        }
        for draft in &mut drafts {
            draft.truncate(draft.iter().take_while(|&&token| (token as usize) < self.vocabulary).count());
        }
        drafts
    }
}
