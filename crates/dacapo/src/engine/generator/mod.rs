//! Chooses each token of a reply under all of its request's rules, and decides where the reply ends.

mod detokenizer;
mod reasoning;
mod stop;

use dacapo_graph::{SampleParams, Sampled};

use self::detokenizer::Detokenizer;
use super::sampling::{self, Sampler};
use crate::api::{Constraint, Finish, Request};
use crate::error::{Error, Result};
use crate::model::{Model, Tokenizer};

/// The tokens of one word of a mask.
const WORD: usize = u32::BITS as usize;

pub struct Generator {
    tokenizer: Tokenizer,
    sampler: Sampler,
    constraint: Option<Box<dyn Constraint>>,
    /// A bit for each token that the request allows, or nothing if it allows all.
    allowed: Vec<u32>,
    /// The model's end tokens and the request's stop tokens, sorted.
    end_tokens: Vec<u32>,
    /// The tokens still to be generated before the reply may end.
    min_tokens: usize,
    detokenizer: Detokenizer,
    control_text: bool,
}

impl Generator {
    pub fn new(request: Request, model: &Model) -> Result<Self> {
        let tokenizer = model.tokenizer()?.clone();
        let ends = tokenizer.0.end_of_generation();
        let mut end_tokens = [ends, &request.stop_tokens].concat();
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let ignored = ends.iter().filter(|end| request.ignore_end && !request.stop_tokens.contains(end));
        let banned = ignored.chain(tokenizer.0.suppressed()).copied().collect();
        let allowed = request.allowed_tokens.map(|tokens| mask_of(&tokens, model.info().vocabulary));
        Ok(Self {
            sampler: Sampler::new(request.sampling.map_or_else(|| model.sampling(), Ok)?, banned),
            constraint: request.constraint,
            allowed: allowed.unwrap_or_default(),
            end_tokens,
            min_tokens: request.min_tokens,
            detokenizer: Detokenizer::new(request.stops, request.reasoning),
            control_text: request.control_text,
            tokenizer,
        })
    }

    /// How a device can do what [`sample`](Self::sample) does, if it can.
    pub fn device_params(&self, history: &[u32]) -> Option<SampleParams> {
        let is_free =
            self.constraint.is_none() && self.allowed.is_empty() && self.detokenizer.overdue_mark().is_none();
        is_free.then(|| self.params(history)).filter(SampleParams::fits_device)
    }

    fn params(&self, history: &[u32]) -> SampleParams {
        self.sampler.params(history, if self.min_tokens > 0 { &self.end_tokens } else { &[] })
    }

    /// Chooses the token that follows `history`. It must then go to [`accept`](Self::accept).
    pub fn sample(&mut self, logits: &[f32], history: &[u32]) -> Result<u32> {
        let mut mask = Vec::new();
        if let Some(constraint) = &mut self.constraint {
            mask.resize(logits.len().div_ceil(WORD), u32::MAX);
            constraint.mask(&mut mask).map_err(Error::Constraint)?;
        }
        if let Some(token) = self.closing_token(logits, &mask) {
            return sampling::check_numbers(logits).map(|()| token);
        }
        mask.iter_mut().zip(&self.allowed).for_each(|(word, allowed)| *word &= allowed);
        let mask = if mask.is_empty() { &self.allowed } else { &mask };
        sampling::token_of(match self.params(history).choose_among(logits, mask) {
            // A grammar that is complete ends the reply, however short it is.
            Sampled::Nothing if self.min_tokens > 0 && self.constraint.is_some() => {
                self.sampler.params(history, &[]).choose_among(logits, mask)
            }
            sampled => sampled,
        })
    }

    /// The token that is forced because the reasoning is over its budget: the rest of a character that was
    /// begun, or else as much of the closing mark as one token holds. If the constraint's `mask` allows no
    /// such token, the reasoning goes on until it does.
    fn closing_token(&self, logits: &[f32], mask: &[u32]) -> Option<u32> {
        let (mark, vocabulary) = (self.detokenizer.overdue_mark()?, &self.tokenizer.0);
        let is_allowed = |token: u32| {
            mask.get(token as usize / WORD).is_none_or(|word| word >> (token % u32::BITS) & 1 == 1)
        };
        let pieces = (0..logits.len() as u32)
            .filter(|&token| is_allowed(token) && !vocabulary.is_control(token) && !self.is_end(token))
            .map(|token| (token, vocabulary.piece(token)))
            .filter(|(_, piece)| !piece.is_empty());
        let closing = if self.detokenizer.is_within_character() {
            let continuations = pieces.filter(|(_, piece)| piece.iter().all(|byte| byte & 0xc0 == 0x80));
            continuations.max_by(|a, b| logits[a.0 as usize].total_cmp(&logits[b.0 as usize]))
        } else {
            pieces
                .filter(|(_, piece)| mark.as_bytes().starts_with(piece))
                .max_by_key(|(_, piece)| piece.len())
        };
        closing.map(|(token, _)| token)
    }

    fn is_end(&self, token: u32) -> bool {
        self.end_tokens.binary_search(&token).is_ok()
    }

    /// Adds a token to the reply. Returns the text to show now, and why the token is the last, if it is.
    pub fn accept(&mut self, token: u32, at_limit: Option<Finish>) -> Result<(String, Option<Finish>)> {
        self.sampler.accept(token);
        if let Some(constraint) = &mut self.constraint {
            constraint.accept(token).map_err(Error::Constraint)?;
        }
        let (ends, may_stop) = (self.is_end(token), self.min_tokens == 0);
        self.min_tokens = self.min_tokens.saturating_sub(1);
        let finish = if ends { Some(Finish::EndOfText) } else { at_limit };
        let is_hidden = ends || (self.tokenizer.0.is_control(token) && !self.control_text);
        let piece = if is_hidden { &[] } else { self.tokenizer.piece(token) };
        let (text, stop) = self.detokenizer.push(piece, may_stop, finish.is_some());
        Ok((text, stop.map(Finish::Stop).or(finish)))
    }
}

fn mask_of(tokens: &[u32], vocabulary: usize) -> Vec<u32> {
    let mut mask = vec![0; vocabulary.div_ceil(WORD)];
    tokens.iter().for_each(|&token| mask[token as usize / WORD] |= 1 << (token % u32::BITS));
    mask
}
