//! The flags of sampling.

use anyhow::Result;
use dacapo::Sampling;

use crate::options::Auto;

/// The stages of sampling, in the order in which they run.
#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingArgs {
    /// How many of the latest tokens the penalties look at; -1 is all
    #[arg(long, value_name = "N", default_value = "64")]
    repeat_last_n: Auto,
    /// Divides the logits of recent tokens; 1 is off
    #[arg(long, value_name = "X", default_value_t = Sampling::default().repeat_penalty)]
    repeat_penalty: f32,
    /// Is taken once from the logits of recent tokens
    #[arg(long, value_name = "X", default_value_t = Sampling::default().presence_penalty)]
    presence_penalty: f32,
    /// Is taken from the logits of recent tokens for each time that they occur
    #[arg(long, value_name = "X", default_value_t = Sampling::default().frequency_penalty)]
    frequency_penalty: f32,
    /// Keep this many of the likeliest tokens; 0 is off
    #[arg(long, value_name = "N", default_value = "40")]
    top_k: Auto,
    /// Keep the fewest tokens that together have this probability; 1 is off
    #[arg(long, value_name = "P", default_value_t = Sampling::default().top_p)]
    top_p: f32,
    /// Keep tokens with at least this share of the best one's probability; 0 is off
    #[arg(long, value_name = "P", default_value_t = Sampling::default().min_p)]
    min_p: f32,
    /// The temperature; 0 always takes the likeliest token
    #[arg(long, alias = "temperature", value_name = "X", default_value_t = Sampling::default().temperature)]
    temp: f32,
    /// The seed; -1 is random
    #[arg(short, long, value_name = "N", default_value = "-1")]
    seed: Auto,
}

impl SamplingArgs {
    pub fn sampling(&self) -> Result<Sampling> {
        let mut sampling = Sampling::default();
        sampling.penalty_window = self.repeat_last_n.0.unwrap_or(usize::MAX);
        sampling.repeat_penalty = self.repeat_penalty;
        sampling.presence_penalty = self.presence_penalty;
        sampling.frequency_penalty = self.frequency_penalty;
        sampling.top_k = self.top_k.0.unwrap_or(0);
        sampling.top_p = self.top_p;
        sampling.min_p = self.min_p;
        sampling.temperature = self.temp;
        sampling.seed = self.seed.0.map(|seed| seed as u64);
        sampling.validate()?;
        Ok(sampling)
    }
}
