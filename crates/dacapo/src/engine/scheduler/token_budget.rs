//! The token budget of chunked prefill. It follows the times of earlier steps, since a token's cost depends
//! on the device, the model and the token's position.

use std::time::Duration;

/// The prefill tokens that fit into a target step time.
struct TimeTarget {
    time: Duration,
    /// Fewer would waste most of a step on reading the weights.
    min_tokens: usize,
    tokens: usize,
}

impl TimeTarget {
    fn new(milliseconds: u64, min_tokens: usize) -> Self {
        Self { time: Duration::from_millis(milliseconds), min_tokens, tokens: min_tokens }
    }

    /// Part of a step's time is fixed, so extrapolating from a quick step underestimates, which is safe.
    fn observe(&mut self, tokens: usize, took: Duration) {
        let scaled = (tokens as f64 * self.time.div_duration_f64(took)) as usize;
        self.tokens = if took > self.time { scaled.max(self.min_tokens) } else { scaled.max(self.tokens) };
    }
}

pub struct TokenBudget {
    /// Half of the 100 ms that a reader notices, which leaves room for misjudged steps.
    with_decode: TimeTarget,
    /// Arrivals and cancellations wait for the step in progress.
    prefill_only: TimeTarget,
}

impl TokenBudget {
    pub fn new() -> Self {
        Self { with_decode: TimeTarget::new(50, 4), prefill_only: TimeTarget::new(500, 32) }
    }

    /// Limits only the steps in which a sequence decodes.
    pub fn only_with_decode() -> Self {
        Self { prefill_only: TimeTarget::new(0, usize::MAX), ..Self::new() }
    }

    /// The most tokens in a step. Prefill always gets at least as many as decode, so it cannot starve.
    pub fn tokens(&self, decoding: usize) -> usize {
        match decoding {
            0 => self.prefill_only.tokens,
            _ => self.with_decode.tokens.max(decoding).saturating_add(decoding),
        }
    }

    pub fn observe(&mut self, tokens: usize, decoding: usize, took: Duration) {
        let target = if decoding == 0 { &mut self.prefill_only } else { &mut self.with_decode };
        if tokens > decoding {
            target.observe(tokens - decoding, took);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds of each step of a prompt of 8,192 tokens, whose last costs thrice its first.
    fn step_times(decoding: usize, fixed: f64, per_token: f64) -> Vec<f64> {
        let (mut token_budget, mut done, mut times) = (TokenBudget::new(), 0, Vec::new());
        while done < 8192 {
            let tokens = token_budget.tokens(decoding).min(decoding + 2048);
            let time = fixed + per_token * tokens as f64 * (1.0 + done as f64 / 4096.0);
            token_budget.observe(tokens, decoding, Duration::from_secs_f64(time / 1e3));
            times.push(time);
            done += tokens - decoding;
        }
        times
    }

    #[test]
    fn steps_settle_near_their_time_on_fast_and_slow_devices() {
        for (decoding, fixed, per_token, aim) in
            [(32, 4.0, 0.03, 50.0), (32, 20.0, 0.1, 50.0), (2, 10.0, 1.5, 50.0), (0, 100.0, 3.0, 500.0)]
        {
            let times = step_times(decoding, fixed, per_token);
            let mean = times.iter().sum::<f64>() / times.len() as f64;
            assert!(times.iter().all(|&time| time < 1.5 * aim) && mean > 0.7 * aim, "{times:?}");
        }
    }

    #[test]
    fn prompts_advance_even_if_decoding_alone_takes_too_long() {
        assert_eq!(step_times(64, 100.0, 2.0).len(), 8192 / 64);
    }
}
