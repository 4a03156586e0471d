//! From a request's sampling settings to the parameters for each token, and from logits to log-probabilities.

mod choose;
mod row;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use dacapo_graph::{Adjustment, Draw, Drawn};

pub use self::choose::{choose, fits_device};
use self::row::{Row, is_broken};
use crate::api::{Logprobs, Sampling};
use crate::error::{Error, Result};

/// One request's sampling state. The host and the device get the same parameters from it, so they agree.
pub struct Sampler {
    settings: Sampling,
    random: fastrand::Rng,
    /// Bans included.
    bias: BTreeMap<u32, f32>,
}

impl Sampler {
    pub fn new(mut settings: Sampling, banned: Vec<u32>) -> Self {
        let random = settings.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        let bans = banned.into_iter().map(|token| (token, f32::NEG_INFINITY));
        let bias = std::mem::take(&mut settings.bias).into_iter().chain(bans).collect();
        Self { settings, random, bias }
    }

    /// The parameters for the token that follows `history`. They stay the same until [`accept`](Self::accept).
    pub fn params(&self, history: &[u32]) -> Draw {
        let Sampling { top_k, top_p, min_p, temperature, .. } = self.settings;
        let (top_k, inverse_temperature) =
            if temperature.recip().is_finite() { (top_k, temperature.recip()) } else { (1, 1.0) };
        let uniform = self.random.clone().f64() as f32;
        Draw {
            adjustments: self.adjustments(history),
            top_k,
            top_p,
            min_p,
            sharpness: inverse_temperature,
            uniform,
        }
    }

    /// Moves on to the next random number.
    pub fn accept(&mut self) {
        self.random.f64();
    }

    /// What bias and penalties do to the logits that follow `history`.
    fn adjustments(&self, history: &[u32]) -> Vec<Adjustment> {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, penalty_window, .. } =
            self.settings;
        let neutral = |token| Adjustment { token, bias: 0.0, penalty: 1.0, deduction: 0.0 };
        let biased = |(&token, &bias)| (token, Adjustment { bias, ..neutral(token) });
        let mut by_token: BTreeMap<_, _> = self.bias.iter().map(biased).collect();
        if (repeat_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0) {
            let mut recent = history[history.len().saturating_sub(penalty_window)..].to_vec();
            recent.sort_unstable();
            for run in recent.chunk_by(u32::eq) {
                let adjustment = by_token.entry(run[0]).or_insert(neutral(run[0]));
                adjustment.penalty = repeat_penalty;
                adjustment.deduction = presence_penalty + frequency_penalty * run.len() as f32;
            }
        }
        by_token.into_values().collect()
    }
}

pub fn token_of(sampled: Drawn) -> Result<u32> {
    match sampled {
        Drawn::Token(token) => Ok(token),
        Drawn::NotANumber => Err(Error::NotANumber),
        Drawn::Nothing => Err(Error::Constraint("no token is allowed here".into())),
    }
}

/// The model's own log-probabilities of `token` and of the `alternatives` likeliest tokens.
pub fn logprobs(logits: &[f32], token: u32, alternatives: usize) -> Result<Logprobs> {
    let row = Row::plain(logits);
    let mut top = row.top(alternatives).ok_or(Error::NotANumber)?;
    let &(_, peak) = top.first().ok_or(Error::NotANumber)?;
    let log_mass = row.mass(peak, 1.0).ln() as f32;
    top.truncate(alternatives);
    top.iter_mut().for_each(|(_, logit)| *logit = *logit - peak - log_mass);
    Ok(Logprobs { chosen: logits[token as usize] - peak - log_mass, top })
}

pub fn check_numbers(logits: &[f32]) -> Result<()> {
    let broken = logits.iter().fold(false, |broken, &logit| broken | is_broken(logit));
    if broken { Err(Error::NotANumber) } else { Ok(()) }
}
