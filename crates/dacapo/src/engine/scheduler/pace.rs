//! Sizes steps by how long earlier ones took, since a token's cost depends on the device, the model
//! and its depth in the context.

use std::time::Duration;

/// The prompt tokens that fit into a stretch of time.
struct Allowance {
    time: Duration,
    /// Fewer would waste most of a step on reading the weights.
    least: usize,
    tokens: usize,
}

impl Allowance {
    fn new(milliseconds: u64, least: usize) -> Self {
        Self { time: Duration::from_millis(milliseconds), least, tokens: least }
    }

    /// Part of a step's time is fixed, so scaling a quick step up errs on the short side.
    fn observe(&mut self, tokens: usize, took: Duration) {
        let scaled = (tokens as f64 * self.time.div_duration_f64(took)) as usize;
        self.tokens = if took > self.time { scaled.max(self.least) } else { scaled.max(self.tokens) };
    }
}

pub struct Pace {
    /// Half of the 100 ms that a reader notices, which leaves room for misjudged steps.
    beside_streams: Allowance,
    /// Arrivals and cancellations wait for the step in progress.
    alone: Allowance,
}

impl Pace {
    pub fn new() -> Self {
        Self { beside_streams: Allowance::new(50, 4), alone: Allowance::new(500, 32) }
    }

    /// Cuts only the steps that have a generating request.
    pub fn only_beside_streams() -> Self {
        Self { alone: Allowance::new(0, usize::MAX), ..Self::new() }
    }

    /// The most tokens in a step. However slow decoding is, prompts may have as much of it.
    pub fn tokens(&self, decoding: usize) -> usize {
        match decoding {
            0 => self.alone.tokens,
            _ => self.beside_streams.tokens.max(decoding).saturating_add(decoding),
        }
    }

    pub fn observe(&mut self, tokens: usize, decoding: usize, took: Duration) {
        let allowance = if decoding == 0 { &mut self.alone } else { &mut self.beside_streams };
        if tokens > decoding {
            allowance.observe(tokens - decoding, took);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds of each step of a prompt of 8,192 tokens, whose last costs thrice its first.
    fn step_times(decoding: usize, fixed: f64, per_token: f64) -> Vec<f64> {
        let (mut pace, mut done, mut times) = (Pace::new(), 0, Vec::new());
        while done < 8192 {
            let tokens = pace.tokens(decoding).min(decoding + 2048);
            let time = fixed + per_token * tokens as f64 * (1.0 + done as f64 / 4096.0);
            pace.observe(tokens, decoding, Duration::from_secs_f64(time / 1e3));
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
