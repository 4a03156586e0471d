//! Chooses each token of a reply under all of its request's rules, and decides where the reply ends.

mod detokenizer;
mod stop;

use dacapo_graph::Draw;

use self::detokenizer::Detokenizer;
use super::sampling::{self, Sampler};
use crate::api::{Constraint, Finish, Request};
use crate::error::{Error, Result};
use crate::model::{Model, Tokenizer};

pub struct Generator {
    tokenizer: Tokenizer,
    sampler: Sampler,
    constraint: Option<Box<dyn Constraint>>,
    detokenizer: Detokenizer,
}

impl Generator {
    pub fn new(request: Request, model: &Model) -> Result<Self> {
        let tokenizer = model.tokenizer()?.clone();
        let ends = if request.ignore_end { tokenizer.0.end_of_generation() } else { &[] };
        let banned = [ends, tokenizer.0.suppressed()].concat();
        Ok(Self {
            sampler: Sampler::new(request.sampling.map_or_else(|| model.sampling(), Ok)?, banned),
            constraint: request.constraint,
            detokenizer: Detokenizer::new(request.stops, request.control_text),
            tokenizer,
        })
    }

    /// How a device can do what [`sample`](Self::sample) does, if it can.
    pub fn device_params(&self, history: &[u32]) -> Option<Draw> {
        self.constraint.is_none().then(|| self.sampler.params(history)).filter(sampling::fits_device)
    }

    /// Chooses the token that follows `history`. It must then go to [`accept`](Self::accept).
    pub fn sample(&mut self, logits: &[f32], history: &[u32]) -> Result<u32> {
        let allowed = self.mask(logits.len())?;
        sampling::token_of(sampling::choose(&self.sampler.params(history), logits, &allowed))
    }

    /// A bit for each token that may come next, or nothing if all may.
    fn mask(&mut self, vocabulary: usize) -> Result<Vec<u32>> {
        let Some(constraint) = &mut self.constraint else { return Ok(Vec::new()) };
        let mut allowed = vec![u32::MAX; vocabulary.div_ceil(u32::BITS as usize)];
        constraint.mask(&mut allowed).map_err(Error::Constraint)?;
        Ok(allowed)
    }

    /// Adds a token to the reply. Returns the text to show now, and why the token is the last, if it is.
    pub fn accept(&mut self, token: u32, at_limit: Option<Finish>) -> Result<(String, Option<Finish>)> {
        self.sampler.accept();
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token).map_err(Error::Constraint)?;
        }
        let ends = self.tokenizer.0.is_end_of_generation(token);
        let finish = if ends { Some(Finish::EndOfText) } else { at_limit };
        let (text, stop) =
            self.detokenizer.push(&self.tokenizer.0, Some(token).filter(|_| !ends), finish.is_some());
        Ok((text, stop.map(Finish::Stop).or(finish)))
    }
}
