//! Sampling as a device does it, so that a token comes back instead of a row of logits.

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
    /// At most [`Self::MAX_ADJUSTMENTS`], and at most one for a token.
    pub adjustments: Vec<Adjustment>,
    /// From 1 to [`Self::MAX_CANDIDATES`]. Of equal logits, the lower token comes first.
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
    pub const MAX_CANDIDATES: usize = 128;
    pub const MAX_ADJUSTMENTS: usize = 512;

    /// The plain definition.
    pub fn choose(&self, logits: &[f32]) -> Sampled {
        let mut kept: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
        for adjustment in &self.adjustments {
            if let Some((_, logit)) = kept.get_mut(adjustment.token as usize) {
                *logit = adjustment.apply(*logit);
            }
        }
        if kept.iter().any(|&(_, logit)| logit.is_nan() || logit == f32::INFINITY) {
            return Sampled::NotANumber;
        }
        kept.retain(|(_, logit)| logit.is_finite());
        kept.sort_by(|a, b| b.1.total_cmp(&a.1));
        kept.truncate(self.top_k);
        let Some(&(likeliest, peak)) = kept.first() else { return Sampled::Nothing };

        let weight = |logit: f32, inverse_temperature: f32| ((logit - peak) * inverse_temperature).exp();
        let mass = |kept: &[(u32, f32)], inverse_temperature| {
            kept.iter().map(|&(_, logit)| weight(logit, inverse_temperature)).sum::<f32>()
        };
        let enough = if self.top_p < 1.0 { self.top_p * mass(&kept, 1.0) } else { f32::INFINITY };
        let is_cut = |&at: &usize| mass(&kept[..at], 1.0) >= enough || weight(kept[at].1, 1.0) < self.min_p;
        kept.truncate((1..kept.len()).find(is_cut).unwrap_or(kept.len()));

        let target = self.uniform * mass(&kept, self.inverse_temperature);
        let chosen = (0..kept.len()).find(|&at| mass(&kept[..=at], self.inverse_temperature) > target);
        Sampled::Token(chosen.map_or(likeliest, |at| kept[at].0))
    }
}
