use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Result, bail};
use dacapo_text::Tokenizer;

use crate::files;
use crate::options::{OverrideArgs, Source};
use crate::prompt::PromptArgs;

#[derive(clap::Args)]
pub struct Args {
    /// Read the text from standard input
    #[arg(long, conflicts_with_all = ["prompt", "file"])]
    stdin: bool,
    /// Print only the ids, as [1, 2, 3]
    #[arg(long)]
    ids: bool,
    /// Add no BOS token, even if the model wants one
    #[arg(long)]
    no_bos: bool,
    /// Treat the names of control tokens as plain text
    #[arg(long)]
    no_parse_special: bool,
    /// Also print the number of tokens
    #[arg(long)]
    show_count: bool,
    /// llama-tokenize needs this to be as quiet as `tokenize` always is.
    #[arg(long, hide = true)]
    log_disable: bool,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    prompt: PromptArgs,
}

pub fn run(args: Args) -> Result<()> {
    // Unlike other commands, this one keeps every byte of a file.
    let bytes = match (&args.prompt.prompt, &args.prompt.file) {
        (Some(text), _) => text.clone().into_bytes(),
        (_, Some(file)) => files::read_bytes(file)?,
        _ if args.stdin => files::read_bytes(Path::new("-"))?,
        _ => bail!("there is no text to tokenize; give -p TEXT, -f FILE or --stdin"),
    };
    let tokenizer =
        Tokenizer::from_gguf(&dacapo_models::open(&args.source.path()?, &args.overrides.override_kv)?)?;
    let tokens = tokenizer.encode_bytes(&args.prompt.unescaped(&bytes), !args.no_bos, !args.no_parse_special);

    let mut out = BufWriter::new(std::io::stdout().lock());
    if args.ids {
        writeln!(out, "{tokens:?}")?;
    } else {
        for &token in &tokens {
            match str::from_utf8(tokenizer.piece(token)) {
                Ok(piece) => writeln!(out, "{token:6} -> '{piece}'")?,
                Err(_) => writeln!(out, "{token:6} -> '{}'", tokenizer.piece(token).escape_ascii())?,
            }
        }
    }
    if args.show_count {
        writeln!(out, "Total number of tokens: {}", tokens.len())?;
    }
    Ok(out.flush()?)
}
