use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use dacapo::{Event, Request};

use crate::files;
use crate::options::{self, Auto, ModelArgs, SessionArgs};

const DEFAULT_CHUNK: usize = 512;
/// The shortest chunk that has a token to score.
const MIN_CHUNK: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// The text, which is cut into chunks of -c tokens (512); the second half of each is scored
    #[arg(short, long)]
    file: PathBuf,
    /// The most chunks to score
    #[arg(long, value_name = "N", default_value = "all")]
    chunks: Auto,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    session: SessionArgs,
}

/// A running mean with its standard error.
#[derive(Default)]
struct Mean {
    count: f64,
    sum: f64,
    squares: f64,
}

impl Mean {
    fn add(&mut self, value: f64) {
        self.count += 1.0;
        self.sum += value;
        self.squares += value * value;
    }

    fn mean(&self) -> f64 {
        self.sum / self.count
    }

    fn error(&self) -> f64 {
        ((self.squares / self.count - self.mean().powi(2)).max(0.0) / (self.count - 1.0).max(1.0)).sqrt()
    }
}

pub fn run(args: Args) -> Result<()> {
    let len = args.session.context().unwrap_or(DEFAULT_CHUNK);
    ensure!(
        len >= MIN_CHUNK,
        "chunks of {len} tokens have nothing to score; raise -c to {MIN_CHUNK} or more"
    );
    let text = files::read_text(&args.file)?;
    let model = args.model.open()?;
    let tokenizer = model.tokenizer()?;
    let tokens = tokenizer.encode_bytes(text.as_bytes(), true, false);
    ensure!(
        tokens.len() / len >= 2,
        "the text has {} tokens, fewer than two chunks of {len}; use a longer text or a smaller -c",
        tokens.len()
    );
    let chunks = tokens.chunks_exact(len).take(args.chunks.nonzero().unwrap_or(usize::MAX));
    let sizes = args.session.options().context(len).all_logits(true).prefix_cache(false);
    let mut session = options::start(&model, &sizes)?;
    report!("{} tokens; scoring {} chunks of {len} on {}", tokens.len(), chunks.len(), model.device().name);

    let (mut out, mut loss) = (std::io::stdout().lock(), Mean::default());
    for (number, chunk) in (1..).zip(chunks) {
        let mut chunk = chunk.to_vec();
        chunk[0] = tokenizer.bos().unwrap_or(chunk[0]);
        session.submit(Request::new(chunk).max_tokens(0).prompt_logprobs(len / 2 + 1))?;
        for event in session.events() {
            match event {
                Event::PromptToken { logprobs, .. } => loss.add(-f64::from(logprobs.chosen)),
                Event::Failed { error, .. } => bail!(error),
                _ => {}
            }
        }
        write!(out, "[{number}]{:.4},", loss.mean().exp())?;
        out.flush()?;
    }
    let perplexity = loss.mean().exp();
    Ok(writeln!(out, "\nFinal estimate: PPL = {perplexity:.4} +/- {:.5}", perplexity * loss.error())?)
}
