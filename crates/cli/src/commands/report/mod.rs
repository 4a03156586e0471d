//! A device's checks and speed as Markdown, for its owner to paste into an issue.

mod checks;
mod machine;
mod random_model;
mod speed;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use dacapo::{Device, Model, ModelOptions};

use crate::options;
use checks::Cases;

#[derive(clap::Args)]
pub struct Args {
    /// auto, cuda, hip or vulkan (both experimental), or cpu
    #[arg(long, alias = "dev", default_value = "auto")]
    device: Device,
    /// The cases to compare with the reference
    #[arg(long, default_value = "sample")]
    cases: Cases,
    /// Time this GGUF file, instead of random weights in the shape of Llama 2 7B
    #[arg(short, long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// The layers of that shape [default: 32, or as many as fit]
    #[arg(long, value_name = "N", conflicts_with = "model", value_parser = count(random_model::LAYERS))]
    layers: Option<usize>,
    /// Prompt tokens
    #[arg(short = 'p', long, value_name = "N", default_value_t = 512, value_parser = count(random_model::CONTEXT))]
    n_prompt: usize,
    /// Generated tokens
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128, value_parser = count(random_model::CONTEXT))]
    n_gen: usize,
}

fn count(max: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max as u64)
}

/// One part of the report. A part that fails says so, and the others still run.
struct Section {
    text: String,
    /// For the command's own error.
    failure: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    let (backend, device, notes) = args.device.internal_backend(false)?;
    ensure!(
        device.device != Device::Reference,
        "the reference is what devices are checked against; choose another --device"
    );
    options::print_notes(&notes);
    report!("reporting on {}: {}", device.name, device.description);
    // A wrong path should not cost the minutes of the checks.
    let options = ModelOptions::new().device(device.device);
    let own_model = args.model.as_ref().map(|path| Model::open(path, &options)).transpose()?;

    let sections = [
        ("dacapo report", machine::describe(&device, &notes)),
        ("Checks", checks::run(args.cases, &*backend, &device)),
        ("Speed", speed::run(&args, own_model, &options)),
    ];
    // All at once, so that no progress is mixed into what is to be copied.
    let (mut failures, mut text) = (Vec::new(), String::new());
    for (title, section) in sections {
        let section = section.unwrap_or_else(|error| {
            let cause = format!("{error:#}");
            Section { text: format!("**Failed:** {}\n", publishable(&cause)), failure: Some(cause) }
        });
        text += &format!("\n## {title}\n\n{}", section.text);
        failures.extend(section.failure);
    }
    std::io::stdout().write_all(text.as_bytes())?;
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

/// A message as one short span of code, without paths, which may hold a user's name.
fn publishable(message: &str) -> String {
    const MAX_CHARS: usize = 400;
    let words = message.split_whitespace().map(|word| if word.contains(['/', '\\']) { "PATH" } else { word });
    let line = words.collect::<Vec<_>>().join(" ").replace('`', "'");
    format!("`{}`", line.chars().filter(|c| !c.is_control()).take(MAX_CHARS).collect::<String>())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_published_message_has_one_line_and_no_paths() {
        let message = "cannot read \"/home/ada/k.cu\":\n  see `C:\\Users\\Ada King\\log`\x1b";
        assert_eq!(super::publishable(message), "`cannot read PATH see PATH PATH`");
    }
}
