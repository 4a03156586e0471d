//! Sequences of random tokens, fed through a session as a benchmark dictates.

use anyhow::Result;
use dacapo::{Model, Request, RequestId, Session};

use crate::generate::run_to_idle;

pub struct Workload {
    pub session: Session,
    random: fastrand::Rng,
    vocabulary: u32,
    /// The tokens that each sequence starts from. They never change, so the prefix cache has them.
    depths: Vec<Vec<u32>>,
    requests: Vec<RequestId>,
}

impl Workload {
    pub fn new(model: &Model, session: Session, depth: usize, sequences: usize) -> Self {
        let (random, vocabulary) = (fastrand::Rng::with_seed(0), model.info().vocabulary as u32);
        let mut workload = Self { session, random, vocabulary, depths: Vec::new(), requests: Vec::new() };
        workload.depths = (0..sequences).map(|_| workload.tokens(depth)).collect();
        workload
    }

    fn tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.random.u32(..self.vocabulary)).collect()
    }

    /// Brings every sequence to its starting depth.
    pub fn fill(&mut self) -> Result<()> {
        for request in self.requests.drain(..) {
            self.session.cancel(request);
        }
        for depth in &self.depths {
            self.requests.push(self.session.submit(Request::manual(depth.clone()))?);
        }
        run_to_idle(&mut self.session)
    }

    /// Appends `count` tokens to every sequence, without computing them yet.
    pub fn feed(&mut self, count: usize) -> Result<()> {
        for index in 0..self.requests.len() {
            let tokens = self.tokens(count);
            self.session.feed(self.requests[index], &tokens)?;
        }
        Ok(())
    }

    /// Computes one batch after another, each with the logits of its last token.
    pub fn compute(&mut self, batches: &[usize]) -> Result<()> {
        batches.iter().try_for_each(|&count| self.feed(count).and_then(|()| run_to_idle(&mut self.session)))
    }
}
