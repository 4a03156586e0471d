//! The sampling parameters of a request.

use crate::error::{Error, Result};

/// How tokens are chosen. The stages run in the order of the fields, with llama.cpp's defaults.
///
/// ```
/// let mut sampling = dacapo::Sampling::default();
/// sampling.temperature = 0.2;
/// sampling.seed = Some(7);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Added to these tokens' logits; minus infinity bans a token. Empty by default.
    pub bias: Vec<(u32, f32)>,
    /// The penalties look at this many of the latest tokens, the prompt's included. 64 by default.
    pub penalty_window: usize,
    /// Divides a recent token's logit, or multiplies it if it is negative. 1 is off, and the default.
    pub repeat_penalty: f32,
    /// Is taken once from a recent token's logit. 0 by default.
    pub presence_penalty: f32,
    /// Is taken from a recent token's logit for each time that it occurs. 0 by default.
    pub frequency_penalty: f32,
    /// Makes the presence and frequency penalties count all generated tokens and none of the prompt's, as
    /// OpenAI defines them. The window then holds for the repeat penalty alone. Off by default.
    pub reply_only_penalties: bool,
    /// Keeps this many of the likeliest tokens. 0 is off; 40 by default.
    pub top_k: usize,
    /// Keeps the fewest tokens that together have this probability. 1 is off; 0.95 by default.
    pub top_p: f32,
    /// Keeps tokens with at least this share of the best one's probability. 0 is off; 0.05 by default.
    pub min_p: f32,
    /// Divides the logits that are left. 0 takes the likeliest token; 0.8 by default.
    pub temperature: f32,
    /// The same seed gives the same tokens from the same logits. Random by default.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            bias: Vec::new(),
            penalty_window: 64,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            reply_only_penalties: false,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            temperature: 0.8,
            seed: None,
        }
    }
}

impl Sampling {
    /// Always takes the likeliest token.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, ..Self::default() }
    }

    /// Refuses values outside their ranges, as [`Session::submit`](crate::Session::submit) does.
    pub fn validate(&self) -> Result<()> {
        if let Some((token, bias)) = self.bias.iter().find(|(_, bias)| bias.is_nan() || *bias > 1e6) {
            return Err(Error::Invalid(format!(
                "logit_bias of token {token} is {bias}, but must be at most 1e6"
            )));
        }
        let ranges = [
            ("repeat_penalty", self.repeat_penalty, 0.001..=1000.0),
            ("presence_penalty", self.presence_penalty, -1000.0..=1000.0),
            ("frequency_penalty", self.frequency_penalty, -1000.0..=1000.0),
            ("top_p", self.top_p, 0.0..=1.0),
            ("min_p", self.min_p, 0.0..=1.0),
            ("temperature", self.temperature, 0.0..=1000.0),
        ];
        match ranges.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, range)) => Err(Error::Invalid(format!(
                "{name} is {value}, but must be from {} to {}",
                range.start(),
                range.end()
            ))),
            None => Ok(()),
        }
    }
}
