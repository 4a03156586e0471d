mod base;
mod statistics;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dacapo::{Event, Model, ModelOptions, Request};

use statistics::{Divergence, Mean, log_softmax};

use crate::files;
use crate::options::{self, Auto, ModelArgs, SessionArgs};
use crate::output::{Destination, Kind};

const DEFAULT_CHUNK: usize = 512;
/// The shortest chunk that has a token to score.
const MIN_CHUNK: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// The text, which is cut into chunks of -c tokens (512); the second half of each is scored
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// The most chunks to score
    #[arg(long, value_name = "N", default_value = "all")]
    chunks: Auto,
    /// Save the tokens and the model's log-probabilities here
    #[arg(long, value_name = "FILE")]
    kl_divergence_base: Option<PathBuf>,
    /// Instead, read that file, and compare the model with it on its tokens
    #[arg(long, requires = "kl_divergence_base")]
    kl_divergence: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    session: SessionArgs,
}

struct Corpus {
    tokens: Vec<u32>,
    chunk_len: usize,
}

/// What happens to whole rows of log-probabilities.
enum Base {
    Unused,
    Save(base::Writer),
    Compare(base::Reader, Divergence),
}

/// The first position of a chunk whose logits count.
fn first_scored(chunk_len: usize) -> usize {
    chunk_len / 2
}

pub fn run(args: Args) -> Result<()> {
    let path = args.model.source.path()?;
    let inputs = args.model.files(&path);
    let check = |path| Destination::check(path, Kind::LogProbabilities, inputs.iter().chain(&args.file));
    let output = args.kl_divergence_base.as_deref().filter(|_| !args.kl_divergence).map(check).transpose()?;
    let model = args.model.open_at(&path, ModelOptions::new())?;
    let (Corpus { tokens, chunk_len }, mut base) = prepare(&args, &model, output)?;
    let sizes = args.session.options().context(chunk_len).all_logits(true).prefix_cache(false);
    let mut session = options::start(&model, &sizes)?;
    report!("scoring {} chunks of {chunk_len} tokens on {}", tokens.len() / chunk_len, model.device().name);

    let (mut out, mut loss) = (std::io::stdout().lock(), Mean::default());
    for (number, chunk) in (1..).zip(tokens.chunks_exact(chunk_len)) {
        let mut chunk = chunk.to_vec();
        chunk[0] = model.tokenizer()?.bos().unwrap_or(chunk[0]);
        let request = Request::new(chunk).max_tokens(0).prompt_logprobs(first_scored(chunk_len) + 1);
        session.submit(if let Base::Unused = base {
            request
        } else {
            request.logits(first_scored(chunk_len))
        })?;
        for event in session.events() {
            match event {
                Event::PromptToken { logprobs, .. } => loss.add(-f64::from(logprobs.chosen)),
                Event::Logits { position, values, .. } if position + 1 < chunk_len => {
                    let logprobs = &log_softmax(values)[..model.info().vocabulary];
                    match &mut base {
                        Base::Unused => {}
                        Base::Save(file) => file.write(logprobs)?,
                        Base::Compare(file, divergence) => divergence.add(&file.read()?, logprobs),
                    }
                }
                Event::Failed { error, .. } => bail!(error),
                _ => {}
            }
        }
        write!(out, "[{number}]{:.4},", loss.mean().exp())?;
        out.flush()?;
    }
    let perplexity = loss.mean().exp();
    writeln!(out, "\nFinal estimate: PPL = {perplexity:.4} +/- {:.5}", perplexity * loss.error())?;
    match base {
        Base::Unused => Ok(()),
        Base::Save(file) => file.finish(),
        Base::Compare(_, divergence) => Ok(write!(out, "{divergence}")?),
    }
}

fn prepare(args: &Args, model: &Model, output: Option<Destination>) -> Result<(Corpus, Base)> {
    let vocabulary = model.info().vocabulary;
    let cut = |Corpus { mut tokens, chunk_len }| {
        let chunks = (tokens.len() / chunk_len).min(args.chunks.nonzero().unwrap_or(usize::MAX));
        tokens.truncate(chunks * chunk_len);
        Corpus { tokens, chunk_len }
    };
    match &args.kl_divergence_base {
        Some(path) if args.kl_divergence => {
            let (file, corpus) = base::Reader::open(path, vocabulary)?;
            let saved = corpus.chunk_len;
            let agrees = args.session.context().is_none_or(|asked| asked == saved);
            ensure!(agrees, "{} has chunks of {saved} tokens; drop -c", path.display());
            if let Some(text) = &args.file {
                ensure!(
                    tokenize(text, model)?.starts_with(&corpus.tokens),
                    "{} was saved from another text than {}; drop -f, or save it again",
                    path.display(),
                    text.display()
                );
            }
            Ok((cut(corpus), Base::Compare(file, Divergence::default())))
        }
        _ => {
            let corpus = cut(read_corpus(args, model)?);
            let Some(output) = output else { return Ok((corpus, Base::Unused)) };
            let file = base::Writer::start(output.create()?, &corpus, vocabulary)?;
            Ok((corpus, Base::Save(file)))
        }
    }
}

fn tokenize(text: &Path, model: &Model) -> Result<Vec<u32>> {
    Ok(model.tokenizer()?.encode_bytes(files::read_text(text)?.as_bytes(), true, false))
}

fn read_corpus(args: &Args, model: &Model) -> Result<Corpus> {
    let chunk_len = args.session.context().unwrap_or(DEFAULT_CHUNK);
    ensure!(chunk_len >= MIN_CHUNK, "chunks of {chunk_len} tokens have nothing to score; raise -c");
    let tokens = tokenize(args.file.as_ref().context("there is no text to score; give -f FILE")?, model)?;
    ensure!(
        tokens.len() / chunk_len >= 2,
        "the text has {} tokens, fewer than two chunks of {chunk_len}; use a longer text or a smaller -c",
        tokens.len()
    );
    Ok(Corpus { tokens, chunk_len })
}
