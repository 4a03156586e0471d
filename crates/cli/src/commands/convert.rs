use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dacapo_convert::{Options, OutType};
use dacapo_hub::{Hub, Progress, Repo, Stage};
use indicatif::HumanBytes;

use crate::progress::Meter;

#[derive(clap::Args)]
pub struct Args {
    /// A folder with config.json, a tokenizer and safetensors, or a Hugging Face repository's USER/REPO
    #[arg(value_name = "DIR_OR_REPO")]
    source: PathBuf,
    /// The GGUF file to write
    #[arg(short, long, alias = "outfile", value_name = "OUT.gguf")]
    output: PathBuf,
    /// How matrices are stored: f32, f16, bf16 or q8_0
    #[arg(long, value_name = "TYPE", default_value_t)]
    outtype: OutType,
}

pub fn run(Args { source, output, outtype }: Args) -> Result<()> {
    let name = output.display().to_string();
    let is_weights = output.extension().is_some_and(|extension| extension == "safetensors");
    ensure!(!is_weights, "-o names the GGUF file to write, and would replace {name}; give it a .gguf name");
    let parent = Path::new(".").join(output.parent().unwrap_or(&output));
    ensure!(parent.is_dir(), "cannot write {name}: its folder does not exist; create it first");

    let mut meter = Meter::default();
    let repo = source.to_str().filter(|_| !source.exists()).and_then(|text| text.parse::<Repo>().ok());
    let folder = match &repo {
        Some(repo) => Hub::from_env()?
            .checkpoint(repo, &mut |progress| meter.show(progress))
            .with_context(|| format!("{repo} is no folder here, and as a repository"))?,
        None => source,
    };
    let options = Options { out_type: outtype, name: repo.map(|repo| repo.name().into()) };
    let mut show =
        |done, total| meter.show(Progress { stage: Stage::Convert, name: "the weights", done, total });
    dacapo_convert::convert(&folder, &output, &options, &mut show)?;
    drop(meter);
    report!("wrote {name} ({})", HumanBytes(output.metadata()?.len()));
    Ok(())
}
