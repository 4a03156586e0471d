//! The flags of sampling.

use anyhow::Result;
use dacapo::Sampling;

use crate::options::Auto;

/// The stages of sampling, in the order in which they run.
#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingArgs {
    /// How many of the latest tokens the penalties look at; -1 is all [default: the model's, or 64]
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<Auto>,
    /// Divides the logits of recent tokens; 1 is off [default: the model's, or 1]
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// Is taken once from the logits of recent tokens
    #[arg(long, value_name = "X", default_value_t = Sampling::default().presence_penalty)]
    presence_penalty: f32,
    /// Is taken from the logits of recent tokens for each time that they occur
    #[arg(long, value_name = "X", default_value_t = Sampling::default().frequency_penalty)]
    frequency_penalty: f32,
    /// Keep this many of the likeliest tokens; 0 is off [default: the model's, or 40]
    #[arg(long, value_name = "N")]
    top_k: Option<Auto>,
    /// Keep the fewest tokens that together have this probability; 1 is off [default: the model's, or 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep tokens with at least this share of the best one's probability; 0 is off [default: the model's, or 0.05]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// The temperature; 0 always takes the likeliest token [default: the model's, or 0.8]
    #[arg(long, alias = "temperature", value_name = "X")]
    temp: Option<f32>,
    /// The seed; -1 and 4294967295 are random
    #[arg(short, long, value_name = "N", default_value = "-1")]
    seed: Auto,
}

impl SamplingArgs {
    /// `sampling`, which is usually the model's, with the values of the flags that were given.
    pub fn apply(&self, mut sampling: Sampling) -> Result<Sampling> {
        sampling.penalty_window =
            self.repeat_last_n.map_or(sampling.penalty_window, |count| count.0.unwrap_or(usize::MAX));
        sampling.repeat_penalty = self.repeat_penalty.unwrap_or(sampling.repeat_penalty);
        sampling.presence_penalty = self.presence_penalty;
        sampling.frequency_penalty = self.frequency_penalty;
        sampling.top_k = self.top_k.map_or(sampling.top_k, |count| count.0.unwrap_or(0));
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.temperature = self.temp.unwrap_or(sampling.temperature);
        sampling.seed = self.seed.0.map(|seed| seed as u64).filter(|&seed| seed != u64::from(u32::MAX));
        sampling.validate()?;
        Ok(sampling)
    }
}
