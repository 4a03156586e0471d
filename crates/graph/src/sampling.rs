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
pub struct Draw {
    /// At most [`Self::MOST_ADJUSTMENTS`], and at most one for a token.
    pub adjustments: Vec<Adjustment>,
    /// From 1 to [`Self::MOST_CANDIDATES`]. Of equal logits, the lower token comes first.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// The reciprocal of the temperature. It is finite.
    pub sharpness: f32,
    /// A random number in `[0, 1]`.
    pub uniform: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drawn {
    Token(u32),
    /// A logit is NaN or infinitely large.
    NotANumber,
    /// Every logit is minus infinity.
    Nothing,
}

impl Draw {
    pub const MOST_CANDIDATES: usize = 128;
    pub const MOST_ADJUSTMENTS: usize = 512;

    /// The plain definition.
    pub fn choose(&self, logits: &[f32]) -> Drawn {
        let mut kept: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
        for adjustment in &self.adjustments {
            if let Some((_, logit)) = kept.get_mut(adjustment.token as usize) {
                *logit = adjustment.apply(*logit);
            }
        }
        if kept.iter().any(|&(_, logit)| logit.is_nan() || logit == f32::INFINITY) {
            return Drawn::NotANumber;
        }
        kept.retain(|(_, logit)| logit.is_finite());
        kept.sort_by(|a, b| b.1.total_cmp(&a.1));
        kept.truncate(self.top_k);
        let Some(&(likeliest, peak)) = kept.first() else { return Drawn::Nothing };

        let weight = |logit: f32, sharpness: f32| ((logit - peak) * sharpness).exp();
        let mass = |kept: &[(u32, f32)], sharpness| {
            kept.iter().map(|&(_, logit)| weight(logit, sharpness)).sum::<f32>()
        };
        let enough = if self.top_p < 1.0 { self.top_p * mass(&kept, 1.0) } else { f32::INFINITY };
        let is_cut = |&at: &usize| mass(&kept[..at], 1.0) >= enough || weight(kept[at].1, 1.0) < self.min_p;
        kept.truncate((1..kept.len()).find(is_cut).unwrap_or(kept.len()));

        let target = self.uniform * mass(&kept, self.sharpness);
        let chosen = (0..kept.len()).find(|&at| mass(&kept[..=at], self.sharpness) > target);
        Drawn::Token(chosen.map_or(likeliest, |at| kept[at].0))
    }
}
