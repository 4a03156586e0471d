//! Drafts from a smaller model. Each is an ordinary greedy request to a session of its own, whose
//! prefix cache takes it back to the last page that held, whatever kind of layers it has.

use super::Wish;
use crate::{Error, Event, Layout, Model, Request, Result, Sampling, Session, SessionOptions};

/// The models of a family may name a few control tokens differently: up to one in this many.
const TOLERANCE: usize = 100;

pub struct DraftModel {
    session: Session,
    /// The target's. The draft model's may be padded further.
    vocabulary: usize,
}

impl DraftModel {
    pub fn new(model: &Model, target: &Model, layout: &Layout) -> Result<Self> {
        let (own, wanted) = (model.tokenizer()?, target.tokenizer()?);
        let shared = own.0.len().min(wanted.0.len());
        let differing = (0..shared as u32).filter(|&id| own.piece(id) != wanted.piece(id)).count();
        if differing > shared / TOLERANCE || model.gives_embeddings() {
            return Err(Error::Invalid(format!(
                "the draft model (-md) cannot write this model's tokens: {differing} of {shared} differ; use \
                 a smaller text model of the same family"
            )));
        }
        let start = || {
            let options = SessionOptions::new().sequences(layout.sequences);
            let context = model.layout(&options)?.cache_tokens.min(layout.cache_tokens);
            model.session(&options.context(context))
        };
        let session = start().map_err(|error| match error {
            Error::OutOfMemory(cause) => Error::OutOfMemory(format!("for the draft model (-md), {cause}")),
            error => error,
        })?;
        Ok(Self { session, vocabulary: target.info().vocabulary })
    }

    /// A sequence that this model cannot continue, as one past its context, goes without a draft.
    pub fn draft(&mut self, wishes: &[Wish<'_>]) -> Vec<Vec<u32>> {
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
