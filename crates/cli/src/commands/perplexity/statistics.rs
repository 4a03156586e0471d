use std::fmt;

use super::base::RANGE;

/// A running mean with its standard error.
#[derive(Default)]
pub struct Mean {
    count: f64,
    sum: f64,
    squares: f64,
}

impl Mean {
    pub fn add(&mut self, value: f64) {
        self.count += 1.0;
        self.sum += value;
        self.squares += value * value;
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.count
    }

    pub fn error(&self) -> f64 {
        ((self.squares / self.count - self.mean().powi(2)).max(0.0) / (self.count - 1.0).max(1.0)).sqrt()
    }
}

pub fn log_softmax(mut logits: Vec<f32>) -> Vec<f32> {
    let peak = logits.iter().copied().fold(f32::MIN, f32::max);
    let log_mass = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum::<f64>().ln() as f32;
    logits.iter_mut().for_each(|logit| *logit = *logit - peak - log_mass);
    logits
}

/// How far a model's probabilities are from a base model's.
#[derive(Default)]
pub struct Divergence {
    mean: Mean,
    maximum: f64,
    same_top: Mean,
}

impl Divergence {
    pub fn add(&mut self, base: &[f32], logprobs: &[f32]) {
        let likely = base.iter().zip(logprobs).filter(|(base, _)| **base > -RANGE);
        let divergence = likely.map(|(base, logprob)| f64::from(base.exp() * (base - logprob))).sum();
        self.mean.add(divergence);
        self.maximum = self.maximum.max(divergence);
        let top = |row: &[f32]| (0..row.len()).min_by(|&a, &b| row[b].total_cmp(&row[a]));
        self.same_top.add(if top(base) == top(logprobs) { 100.0 } else { 0.0 });
    }
}

impl fmt::Display for Divergence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Mean    KLD: {:10.6} ± {:10.6}", self.mean.mean(), self.mean.error())?;
        writeln!(f, "Maximum KLD: {:10.6}", self.maximum)?;
        writeln!(f, "Same top p: {:6.3} ± {:5.3} %", self.same_top.mean(), self.same_top.error())
    }
}
