//! The flags of speculative decoding.

use std::path::PathBuf;

use anyhow::{Context, Result};
use dacapo::Speculation;

use crate::options::ModelArgs;

#[derive(clap::Args)]
#[command(next_help_heading = "Speculative decoding")]
pub struct SpeculationArgs {
    /// Draft tokens with this smaller model of the same vocabulary
    #[arg(long, aliases = ["md", "spec-draft-model"], value_name = "FILE", group = "drafts")]
    model_draft: Option<PathBuf>,
    /// Draft tokens from repetitions in the prompt and the answer
    #[arg(long, value_name = "TYPE", value_parser = ["ngram-simple"], group = "drafts")]
    spec_type: Option<String>,
    /// The longest draft [default: 7]
    #[arg(long, alias = "draft-max", value_name = "N", requires = "drafts")]
    spec_draft_n_max: Option<usize>,
}

impl SpeculationArgs {
    /// A draft model runs where `target` does.
    pub fn open(&self, target: &ModelArgs) -> Result<Option<Speculation>> {
        let speculation = match (&self.model_draft, &self.spec_type) {
            (Some(path), _) => Speculation::model(target.open_draft(path).context("the draft model (-md)")?),
            (None, Some(_)) => Speculation::ngrams(),
            (None, None) => return Ok(None),
        };
        Ok(Some(self.spec_draft_n_max.into_iter().fold(speculation, Speculation::max_tokens)))
    }
}
