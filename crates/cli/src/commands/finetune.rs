use std::io::{IsTerminal, Write, stdout};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use dacapo::{Finetune, FinetuneOptions, ModelOptions};
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::files;
use crate::options::{self, Auto, ModelArgs};
use crate::output::{Destination, Kind};
use crate::tasks::print_tasks;
use crate::training_file;

#[derive(clap::Args)]
pub struct Args {
    /// The training data: a text, or JSON Lines of {"messages": [...]} or {"text": "..."}
    #[arg(short, long, value_name = "DATA")]
    file: PathBuf,
    /// The adapter to write. A run that was cut short resumes from ADAPTER.checkpoint
    #[arg(short, long, value_name = "ADAPTER", required_unless_present = "profile")]
    output: Option<PathBuf>,
    /// Tokens in a batch; 512, or what the longest chat needs up to 4096
    #[arg(short, long, value_name = "N", default_value = "auto")]
    ctx_size: Auto,
    /// Passes over the data
    #[arg(long, value_name = "N", default_value_t = 2)]
    epochs: usize,
    /// The highest learning rate
    #[arg(long, alias = "lr", value_name = "X", default_value = "4e-4")]
    learning_rate: f32,
    /// The rank of a new adapter; --lora trains an existing one further instead
    #[arg(long, value_name = "R", default_value_t = 16, conflicts_with_all = ["lora", "lora_scaled"])]
    rank: usize,
    /// Batches whose gradients make one step
    #[arg(long, value_name = "N", default_value_t = 1)]
    accumulate: usize,
    /// Decides the first values and the order of the data
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Keep the data in its order
    #[arg(long, conflicts_with = "seed")]
    no_shuffle: bool,
    /// The least time between checkpoints
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    checkpoint_every: u64,
    /// Time the kernels of a step on a GPU, and train nothing
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    ensure!(!args.model.quantizes_kv_cache(), "training has no KV cache to quantize; drop -ctk and -ctv");
    let options = FinetuneOptions::new()
        .context(args.ctx_size.nonzero())
        .epochs(args.epochs)
        .learning_rate(args.learning_rate)
        .rank(args.rank)
        .accumulation(args.accumulate)
        .seed(Some(args.seed).filter(|_| !args.no_shuffle));
    let options = match &args.model.adapters.all()[..] {
        [] => options,
        [(path, strength)] => options.start_from(path, *strength),
        _ => bail!("only one adapter can be trained further; give --lora once"),
    };
    let (text, path) = (files::read_text(&args.file)?, args.model.source.path()?);
    let (inputs, output) = (args.model.files(&path), args.output.as_deref().filter(|_| !args.profile));
    // The checkpoint needs no check: an existing file under its name is resumed from, or refused.
    output
        .map(|output| Destination::check(output, Kind::Adapter, inputs.iter().chain([&args.file])))
        .transpose()?;

    let model = args.model.open_unadapted(&path, ModelOptions::new())?;
    let mut run = model.finetune(training_file::classify(&args.file, &text)?, &options)?;
    options::print_notes(run.notes());
    let Some(output) = output else {
        let tasks = run.profile()?;
        ensure!(!tasks.is_empty(), "only a GPU has kernels to time; drop --profile");
        return print_tasks(&mut stdout(), &tasks);
    };

    let checkpoint = output.with_added_extension("checkpoint");
    if checkpoint.exists() {
        run.resume(&checkpoint)?;
        report!("resuming from {} after step {}", checkpoint.display(), run.steps_done());
    }
    report!("training for {} steps on {}", run.steps(), model.device().name);
    train(&mut run, &checkpoint, Duration::from_secs(args.checkpoint_every))?;
    run.save_adapter(output)?;
    // One that cannot be removed only makes the same command finish sooner.
    let _ = std::fs::remove_file(&checkpoint);
    report!("wrote {}; use it with --lora", output.display());
    Ok(())
}

/// Shows a bar on a terminal. Anywhere else, standard output gets a line for each step.
fn train(run: &mut Finetune, checkpoint: &Path, interval: Duration) -> Result<()> {
    let style =
        ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}").expect("the template is valid");
    let bar = ProgressBar::new(run.steps() as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    // A reader that goes away must not end the training.
    let print = |line: String| bar.suspend(|| drop(writeln!(stdout(), "{line}")));
    let print_held_out = |run: &mut Finetune| -> Result<()> {
        run.held_out_loss()?
            .inspect(|loss| print(format!("held-out loss {loss:.4} after step {}", run.steps_done())));
        Ok(())
    };
    print_held_out(run)?;
    let (mut saved, mut recent) = (Instant::now(), None::<(f64, f64)>);
    while let (start, Some(step)) = (Instant::now(), run.step()?) {
        let (done, seconds) = (run.steps_done(), start.elapsed().as_secs_f64());
        let blend = |old: f64, new: f64| 0.9 * old + 0.1 * new;
        let (loss, step_time) =
            recent.map_or((step.loss, seconds), |old| (blend(old.0, step.loss), blend(old.1, seconds)));
        recent = Some((loss, step_time));
        let left = HumanDuration(Duration::from_secs_f64(step_time * (run.steps() - done) as f64));
        bar.set_position(done as u64);
        bar.set_message(format!(
            "loss {loss:.4}, {:.0} tokens/s, {left} left",
            step.tokens as f64 / step_time
        ));
        if bar.is_hidden() || !stdout().is_terminal() {
            let (steps, tokens) = (run.steps(), step.tokens);
            print(format!(
                "step {done}/{steps}: loss {:.4}, {tokens} tokens in {seconds:.4} s, {left} left",
                step.loss
            ));
        }
        if step.ends_epoch {
            print_held_out(run)?;
        }
        if saved.elapsed() >= interval && done < run.steps() {
            run.save_checkpoint(checkpoint)?;
            saved = Instant::now();
        }
    }
    recent.inspect(|(loss, _)| report!("the loss of the last steps was {loss:.4}"));
    Ok(())
}
