//! From logits to a token.

mod row;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use dacapo_graph::{Adjustment, Draw, Drawn};
use row::{Candidate, Row, is_broken, place_at_mass};

use crate::api::{Logprobs, Sampling};
use crate::error::{Error, Result};

/// Without top-k, this many candidates are tried first, and eight times more while they fall short.
const FIRST_GUESS: usize = 64;

impl Sampling {
    /// Fills `kept` with what top-k, top-p and min-p leave, likeliest first.
    fn truncate(&self, row: Row<'_>, kept: &mut Vec<Candidate>) -> Result<()> {
        let mut count = if self.top_k > 0 { self.top_k } else { FIRST_GUESS };
        let mut whole_mass = None;
        loop {
            let peak = best(row, count, kept)?.1;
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
            return Ok(());
        }
    }

    /// The token that `uniform`, which lies in `[0, 1)`, stands for.
    fn choose(&self, row: Row<'_>, uniform: f64, kept: &mut Vec<Candidate>) -> Result<u32> {
        let scale = self.temperature.recip();
        if scale.is_infinite() {
            return Ok(best(row, 1, kept)?.0);
        }
        if self.top_k == 0 && self.top_p == 1.0 && self.min_p == 0.0 {
            let (likeliest, peak) = best(row, 1, kept)?;
            return Ok(row.token_at_mass(peak, scale, uniform * row.mass(peak, scale)).unwrap_or(likeliest));
        }
        self.truncate(row, kept)?;
        let weights = || kept.iter().map(|(_, logit)| ((logit - kept[0].1) * scale).exp());
        let target = uniform * weights().map(f64::from).sum::<f64>();
        Ok(kept[place_at_mass(weights(), target).unwrap_or(0)].0)
    }
}

/// Fills `kept` as [`Row::top`] does, and returns the first.
fn best(row: Row<'_>, count: usize, kept: &mut Vec<Candidate>) -> Result<Candidate> {
    row.top(count, kept)?;
    kept.first().copied().ok_or_else(nothing_allowed)
}

/// One request's random numbers and buffers.
pub(crate) struct Sampler {
    settings: Sampling,
    random: fastrand::Rng,
    /// Bans included.
    bias: BTreeMap<u32, f32>,
    recent: Vec<u32>,
    adjustments: Vec<Adjustment>,
    replaced: Vec<Candidate>,
    kept: Vec<Candidate>,
}

impl Sampler {
    pub fn new(settings: Sampling, banned: Vec<u32>) -> Self {
        let random = settings.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed);
        let bias = settings
            .bias
            .iter()
            .copied()
            .chain(banned.into_iter().map(|id| (id, f32::NEG_INFINITY)))
            .collect();
        Self {
            settings,
            random,
            bias,
            recent: Vec::new(),
            adjustments: Vec::new(),
            replaced: Vec::new(),
            kept: Vec::new(),
        }
    }

    /// Lists the changes that bias and penalties make to the logits that follow `history`, by token.
    fn adjust(&mut self, history: &[u32]) {
        let Sampling { repeat_penalty, presence_penalty, frequency_penalty, penalty_window, .. } =
            self.settings;
        let biased = |token| Adjustment {
            token,
            bias: *self.bias.get(&token).unwrap_or(&0.0),
            penalty: 1.0,
            deduction: 0.0,
        };
        self.adjustments.clear();
        if (repeat_penalty, presence_penalty, frequency_penalty) != (1.0, 0.0, 0.0) {
            history[history.len().saturating_sub(penalty_window)..].clone_into(&mut self.recent);
            self.recent.sort_unstable();
            self.adjustments.extend(self.recent.chunk_by(u32::eq).map(|run| Adjustment {
                penalty: repeat_penalty,
                deduction: presence_penalty + frequency_penalty * run.len() as f32,
                ..biased(run[0])
            }));
        }
        let unpenalised = self.bias.keys().filter(|token| self.recent.binary_search(token).is_err());
        self.adjustments.extend(unpenalised.copied().map(biased));
        self.adjustments.sort_unstable_by_key(|adjustment| adjustment.token);
    }

    /// Draws the token that follows `history`. `allowed` has a bit for each token, or is empty.
    pub fn sample(&mut self, logits: &[f32], history: &[u32], allowed: &[u32]) -> Result<u32> {
        self.adjust(history);
        let replace =
            |change: &Adjustment| Some((change.token, change.apply(*logits.get(change.token as usize)?)));
        self.replaced.clear();
        self.replaced.extend(self.adjustments.iter().filter_map(replace));
        self.settings.choose(
            Row { logits, replaced: &self.replaced, allowed },
            self.random.f64(),
            &mut self.kept,
        )
    }

    /// What a device would have to do for [`sample`](Self::sample), if it can. The random number stays
    /// unused until [`accept`](Self::accept).
    pub fn draw(&mut self, history: &[u32]) -> Option<Draw> {
        let Sampling { top_k, top_p, min_p, temperature, .. } = self.settings;
        let (top_k, sharpness) =
            if temperature.recip().is_finite() { (top_k, temperature.recip()) } else { (1, 1.0) };
        if !(1..=Draw::MOST_CANDIDATES).contains(&top_k) {
            return None;
        }
        self.adjust(history);
        let uniform = self.random.clone().f64() as f32;
        (self.adjustments.len() <= Draw::MOST_ADJUSTMENTS).then(|| Draw {
            adjustments: self.adjustments.clone(),
            top_k,
            top_p,
            min_p,
            sharpness,
            uniform,
        })
    }

    pub fn accept(&mut self, drawn: Drawn) -> Result<u32> {
        self.random.f64();
        match drawn {
            Drawn::Token(token) => Ok(token),
            Drawn::NotANumber => Err(Error::NotANumber),
            Drawn::Nothing => Err(nothing_allowed()),
        }
    }
}

fn nothing_allowed() -> Error {
    Error::Constraint("no token is allowed here".into())
}

/// The model's own log-probabilities of `token` and of the `alternatives` likeliest tokens.
pub(crate) fn logprobs(logits: &[f32], token: u32, alternatives: usize) -> Result<Logprobs> {
    let (row, mut top) = (Row::plain(logits), Vec::new());
    let peak = best(row, alternatives, &mut top).map_err(|_| Error::NotANumber)?.1;
    let log_mass = row.mass(peak, 1.0).ln() as f32;
    top.truncate(alternatives);
    top.iter_mut().for_each(|(_, logit)| *logit = *logit - peak - log_mass);
    Ok(Logprobs { chosen: logits[token as usize] - peak - log_mass, top })
}

pub(crate) fn check_numbers(logits: &[f32]) -> Result<()> {
    let broken = logits.iter().fold(false, |broken, &logit| broken | is_broken(logit));
    if broken { Err(Error::NotANumber) } else { Ok(()) }
}
