//! The flags for a model's chat template.

use std::path::PathBuf;

use anyhow::Result;
use dacapo::ModelOptions;

use crate::files;
use crate::options::Auto;

#[derive(clap::Args)]
pub struct TemplateArgs {
    /// A Jinja template to use instead of the model's
    #[arg(long, value_name = "FILE")]
    pub chat_template_file: Option<PathBuf>,
    /// Whether a model that can reason does, unless a request says; `auto` is `on`, as in llama.cpp
    #[arg(long, value_parser = ["on", "off", "auto"], default_value = "auto")]
    reasoning: String,
    /// End the reasoning after this many tokens, unless a request says; -1 is no limit
    #[arg(long, value_name = "N", default_value = "-1")]
    pub reasoning_budget: Auto,
}

impl TemplateArgs {
    /// The template's `enable_thinking`.
    pub fn reasons(&self) -> bool {
        self.reasoning != "off"
    }

    pub fn options(&self) -> Result<ModelOptions> {
        let source = self.chat_template_file.as_deref().map(files::read_text).transpose()?;
        Ok(source.into_iter().fold(ModelOptions::new(), ModelOptions::chat_template))
    }
}
