//! Drafts from a smaller model. Each is an ordinary greedy request to a session of its own, whose
//! prefix cache takes it back to the last page that held, whatever kind of layers it has.

use super::session::Session;
use super::speculation::{Proposer, Wish};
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
    fn propose(&mut self, wishes: &[Wish<'_>]) -> Vec<Vec<u32>> {
        let request =
            |wish: &Wish<'_>| Request::new(wish.tokens).sampling(Sampling::greedy()).max_tokens(wish.room);
        let requests: Vec<_> = wishes.iter().map(|wish| self.session.submit(request(wish)).ok()).collect();
        let mut drafts = vec![Vec::new(); wishes.len()];
        for event in self.session.events() {
            if let Event::Token { request, id, .. } = event
                && let Some(place) = requests.iter().position(|&known| known == Some(request))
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
