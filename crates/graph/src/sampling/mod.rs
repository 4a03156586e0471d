//! Sampling: the parameters for one token, and the host sampler that defines what they mean.
//!
//! The engine, the reference back end and the tests of the GPU's sampler all use this one implementation.

mod row;
#[cfg(test)]
mod tests;

use self::row::{Candidate, Row, is_broken, place_at_mass};

/// Without top-k, this many candidates are tried first, and eight times more while they fall short.
const FIRST_CANDIDATES: usize = 64;

/// A change to one token's logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adjustment {
    pub token: u32,
    pub bias: f32,
    /// Divides a positive logit, and multiplies a negative one.
    pub penalty: f32,
    pub deduction: f32,
}

impl Adjustment {
    pub fn apply(&self, logit: f32) -> f32 {
        let biased = logit + self.bias;
        (if biased > 0.0 { biased / self.penalty } else { biased * self.penalty }) - self.deduction
    }
}

/// How a token is chosen from a row of logits. The stages run in the order of the fields.
#[derive(Clone, Debug, PartialEq)]
pub struct SampleParams {
    /// At most one for a token.
    pub adjustments: Vec<Adjustment>,
    /// 0 is off. Of equal logits, the lower token comes first.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// The reciprocal of the temperature. It is finite.
    pub inverse_temperature: f32,
    /// A random number in `[0, 1]`.
    pub uniform: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sampled {
    Token(u32),
    /// A logit is NaN or infinitely large.
    NotANumber,
    /// Every logit is minus infinity.
    Nothing,
}

impl SampleParams {
    /// The largest top-k, and the most adjustments, that a device takes.
    pub const MAX_CANDIDATES: usize = 128;
    pub const MAX_ADJUSTMENTS: usize = 512;

    /// Whether a device's sampler takes these parameters.
    pub fn fits_device(&self) -> bool {
        (1..=Self::MAX_CANDIDATES).contains(&self.top_k) && self.adjustments.len() <= Self::MAX_ADJUSTMENTS
    }

    /// Samples a token, as a device does.
    pub fn choose(&self, logits: &[f32]) -> Sampled {
        self.choose_among(logits, &[])
    }

    /// Samples among the tokens that have a bit in `allowed`, or among all if it is empty.
    pub fn choose_among(&self, logits: &[f32], allowed: &[u32]) -> Sampled {
        let adjusted = self.adjustments.iter().filter_map(|adjustment| {
            Some((adjustment.token, adjustment.apply(*logits.get(adjustment.token as usize)?)))
        });
        let mut replaced: Vec<_> = adjusted.collect();
        replaced.sort_unstable_by_key(|&(token, _)| token);
        let row = Row { logits, replaced: &replaced, allowed };
        let (scale, uniform) = (self.inverse_temperature, f64::from(self.uniform));

        let keeps_all = self.top_k == 0 && self.top_p == 1.0 && self.min_p == 0.0;
        let Some(kept) = (if keeps_all { row.top(1) } else { self.truncate(row) }) else {
            return Sampled::NotANumber;
        };
        let Some(&(likeliest, peak)) = kept.first() else { return Sampled::Nothing };
        let token = if keeps_all {
            row.token_at_mass(peak, scale, uniform * row.mass(peak, scale))
        } else {
            let weights = || kept.iter().map(|(_, logit)| ((logit - peak) * scale).exp());
            place_at_mass(weights(), uniform * weights().map(f64::from).sum::<f64>()).map(|at| kept[at].0)
        };
        Sampled::Token(token.unwrap_or(likeliest))
    }

    /// What top-k, top-p and min-p leave, likeliest first, or `None` if a logit is broken.
    fn truncate(&self, row: Row<'_>) -> Option<Vec<Candidate>> {
        let mut count = if self.top_k > 0 { self.top_k } else { FIRST_CANDIDATES };
        let mut whole_mass = None;
        loop {
            let mut kept = row.top(count)?;
            let Some(&(_, peak)) = kept.first() else { return Some(kept) };
            let weights = || kept.iter().map(|(_, logit)| (logit - peak).exp());
            let by_top_p = (self.top_p < 1.0).then(|| {
                let mass = match self.top_k {
                    0 => *whole_mass.get_or_insert_with(|| row.mass(peak, 1.0)),
                    _ => weights().map(f64::from).sum(),
                };
                place_at_mass(weights(), (mass * f64::from(self.top_p)).next_down()).map(|last| last + 1)
            });
            let by_min_p = weights().position(|weight| weight < self.min_p);
            match by_top_p.flatten().into_iter().chain(by_min_p).min() {
                Some(len) => kept.truncate(len),
                None if self.top_k == 0 && kept.len() == count => {
                    count *= 8;
                    continue;
                }
                None => {}
            }
            return Some(kept);
        }
    }
}

/// The log-probability of `token`, and the `count` likeliest tokens with theirs. `None` if a logit is broken.
pub fn log_softmax(logits: &[f32], token: u32, count: usize) -> Option<(f32, Vec<(u32, f32)>)> {
    let row = Row::plain(logits);
    let mut top = row.top(count)?;
    let &(_, peak) = top.first()?;
    let log_mass = row.mass(peak, 1.0).ln() as f32;
    top.truncate(count);
    top.iter_mut().for_each(|(_, logit)| *logit = *logit - peak - log_mass);
    Some((logits[token as usize] - peak - log_mass, top))
}

/// Whether a logit is NaN or infinitely large.
pub fn has_broken_logit(logits: &[f32]) -> bool {
    logits.iter().fold(false, |broken, &logit| broken | is_broken(logit))
}
