//! From a request's sampling settings to the parameters for each token, and from logits to log-probabilities.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use dacapo_graph::{Adjustment, SampleParams, Sampled, has_broken_logit, log_softmax};

use crate::api::{Logprobs, Sampling};
use crate::error::{Error, Result};

/// One request's sampling state. The host and the device get the same parameters from it, so they agree.
pub struct Sampler {
    settings: Sampling,
    random: fastrand::Rng,
    /// Bans included.
    bias: BTreeMap<u32, f32>,
    /// How often each token has been generated, if the penalties need that. It outlasts a context shift.
    reply_counts: BTreeMap<u32, u32>,
}

impl Sampler {
    pub fn new(mut settings: Sampling, banned: Vec<u32>) -> Self {
        let random = settings.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        let bans = banned.into_iter().map(|token| (token, f32::NEG_INFINITY));
        let bias = std::mem::take(&mut settings.bias).into_iter().chain(bans).collect();
        Self { settings, random, bias, reply_counts: BTreeMap::new() }
    }

    /// The parameters for the token that follows `history`, which must be none of `banned`. Their random
    /// number stays the same until [`accept`](Self::accept).
    pub fn params(&self, history: &[u32], banned: &[u32]) -> SampleParams {
        let Sampling { top_k, top_p, min_p, temperature, .. } = self.settings;
        let (top_k, inverse_temperature) =
            if temperature.recip().is_finite() { (top_k, temperature.recip()) } else { (1, 1.0) };
        let uniform = self.random.clone().f64() as f32;
        SampleParams {
            adjustments: self.adjustments(history, banned),
            top_k,
            top_p,
            min_p,
            inverse_temperature,
            uniform,
        }
    }

    /// Counts a generated token, and moves on to the next random number.
    pub fn accept(&mut self, token: u32) {
        self.random.f64();
        let Sampling { reply_only_penalties, presence_penalty, frequency_penalty, .. } = self.settings;
        if reply_only_penalties && (presence_penalty, frequency_penalty) != (0.0, 0.0) {
            *self.reply_counts.entry(token).or_default() += 1;
        }
    }

    /// What bias, bans and penalties do to the logits that follow `history`.
    fn adjustments(&self, history: &[u32], banned: &[u32]) -> Vec<Adjustment> {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, penalty_window, .. } =
            self.settings;
        let deduction = |count: f32| presence_penalty + frequency_penalty * count;
        let mut by_token = BTreeMap::new();
        for (&token, &bias) in self.bias.iter().chain(banned.iter().map(|token| (token, &f32::NEG_INFINITY)))
        {
            adjustment_of(&mut by_token, token).bias = bias;
        }
        for (&token, &count) in &self.reply_counts {
            adjustment_of(&mut by_token, token).deduction = deduction(count as f32);
        }
        let deducts_in_window =
            !self.settings.reply_only_penalties && (presence_penalty, frequency_penalty) != (0.0, 0.0);
        if deducts_in_window || repeat_penalty != 1.0 {
            let mut recent = history[history.len().saturating_sub(penalty_window)..].to_vec();
            recent.sort_unstable();
            for run in recent.chunk_by(u32::eq) {
                let adjustment = adjustment_of(&mut by_token, run[0]);
                adjustment.penalty = repeat_penalty;
                if deducts_in_window {
                    adjustment.deduction = deduction(run.len() as f32);
                }
            }
        }
        by_token.into_values().collect()
    }
}

fn adjustment_of(by_token: &mut BTreeMap<u32, Adjustment>, token: u32) -> &mut Adjustment {
    by_token.entry(token).or_insert(Adjustment { token, bias: 0.0, penalty: 1.0, deduction: 0.0 })
}

pub fn token_of(sampled: Sampled) -> Result<u32> {
    match sampled {
        Sampled::Token(token) => Ok(token),
        Sampled::NotANumber => Err(Error::NotANumber),
        Sampled::Nothing => Err(Error::Constraint("no token is allowed here".into())),
    }
}

/// The model's own log-probabilities of `token` and of the `alternatives` likeliest tokens.
pub fn logprobs(logits: &[f32], token: u32, alternatives: usize) -> Result<Logprobs> {
    let (chosen, top) = log_softmax(logits, token, alternatives).ok_or(Error::NotANumber)?;
    Ok(Logprobs { chosen, top })
}

pub fn check_numbers(logits: &[f32]) -> Result<()> {
    if has_broken_logit(logits) { Err(Error::NotANumber) } else { Ok(()) }
}
