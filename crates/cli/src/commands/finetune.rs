use std::io::{IsTerminal, Write, stdout};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use dacapo::{Finetune, FinetuneOptions, FinetunePlan, ModelOptions, TrainingSet};
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressStyle};

use crate::files;
use crate::options::{self, Auto, ModelArgs};
use crate::output::{Destination, Kind};
use crate::tasks::print_tasks;
use crate::training::file::TrainingFile;
use crate::training::log::Log;

#[derive(clap::Args)]
pub struct Args {
    /// The training data: texts, or examples in JSON Lines, JSON, CSV, TSV or Parquet
    #[arg(short, long, value_name = "DATA", required = true, num_args = 1..)]
    file: Vec<PathBuf>,
    /// Data for the held-out loss, instead of a twentieth of the training data
    #[arg(long, value_name = "DATA", num_args = 1..)]
    eval_file: Vec<PathBuf>,
    /// A field or column to pass over; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    ignore_field: Vec<String>,
    /// A Jinja template to use instead of the model's
    #[arg(long, value_name = "FILE")]
    chat_template_file: Option<PathBuf>,
    /// The adapter to write. A run that was cut short resumes from ADAPTER.checkpoint
    #[arg(short, long, value_name = "ADAPTER", required_unless_present_any = ["profile", "dry_run"])]
    output: Option<PathBuf>,
    /// Tokens in a batch; 512, or what the longest chat needs up to 4096
    #[arg(short, long, value_name = "N", default_value = "auto")]
    ctx_size: Auto,
    /// Passes over the data
    #[arg(long, value_name = "N", default_value_t = 2)]
    epochs: usize,
    /// The highest learning rate; 4e-4, or 5e-5 for preference pairs
    #[arg(long, alias = "lr", value_name = "X")]
    learning_rate: Option<f32>,
    /// For preference pairs, how closely DPO holds on to the model; 0.1
    #[arg(long, value_name = "X")]
    beta: Option<f32>,
    /// The rank of a new adapter; --lora trains an existing one further instead
    #[arg(long, value_name = "R", default_value_t = 16, conflicts_with_all = ["lora", "lora_scaled"])]
    rank: usize,
    /// Also adapt the routed experts of an MoE model, with this rank
    #[arg(long, value_name = "R", conflicts_with_all = ["lora", "lora_scaled"])]
    expert_rank: Option<usize>,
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
    /// Write each step's loss to this file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    loss_log: Option<PathBuf>,
    /// Show an example as the model will see it, and the steps and memory needed; train nothing
    #[arg(long)]
    dry_run: bool,
    /// Time the kernels of a step on a GPU, and train nothing
    #[arg(long, conflicts_with_all = ["dry_run", "loss_log"])]
    profile: bool,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    ensure!(!args.model.quantizes_kv_cache(), "training has no KV cache to quantize; drop -ctk and -ctv");
    let options = FinetuneOptions::new()
        .context(args.ctx_size.nonzero())
        .epochs(args.epochs)
        .rank(args.rank)
        .expert_rank(args.expert_rank)
        .accumulation(args.accumulate)
        .seed(Some(args.seed).filter(|_| !args.no_shuffle));
    let options = args.learning_rate.into_iter().fold(options, FinetuneOptions::learning_rate);
    let options = args.beta.into_iter().fold(options, FinetuneOptions::beta);
    let options = match &args.model.adapters.all()[..] {
        [] => options,
        [(path, strength)] => options.start_from(path, *strength),
        _ => bail!("only one adapter can be trained further; give --lora once"),
    };
    let read =
        |paths: &[PathBuf]| paths.iter().map(|path| TrainingFile::read(path)).collect::<Result<Vec<_>>>();
    let (learned, held_out, path) = (read(&args.file)?, read(&args.eval_file)?, args.model.source.path()?);
    let data = learned.iter().fold(TrainingSet::new(), |set, file| set.learn(&file.name, file.data()));
    let data = held_out.iter().fold(data, |set, file| set.hold_out(&file.name, file.data()));
    let data = args.ignore_field.iter().fold(data, |set, name| set.ignore_field(name));

    let (model_files, output) = (args.model.files(&path), args.output.as_deref().filter(|_| !args.profile));
    let inputs =
        || model_files.iter().chain(&args.file).chain(&args.eval_file).chain(&args.chat_template_file);
    // The checkpoint needs no check: an existing file under its name is resumed from, or refused.
    output.map(|output| Destination::check(output, Kind::Adapter, inputs())).transpose()?;
    let log = args.loss_log.as_deref().map(|log| check_log(log, output, inputs())).transpose()?;

    // As one of the model's keys, the template is part of what a checkpoint must match.
    let template = args.chat_template_file.as_deref().map(files::read_text).transpose()?;
    let changes = template.into_iter().flat_map(|source| {
        [format!("tokenizer.chat_template=str:{source}"), "tokenizer.chat_template.tool_use=".into()]
    });
    let for_training = ModelOptions::new().internal_for_training();
    let model = args.model.open_unadapted(&path, changes.fold(for_training, ModelOptions::override_kv))?;
    if args.dry_run {
        let plan = model.plan_finetune(data, &options)?;
        options::print_notes(&plan.notes);
        return print_plan(&mut stdout(), &plan, &model.device().name);
    }
    let mut run = model.finetune(data, &options)?;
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
    let mut log = log.map(|log| Log::open(log, run.steps_done())).transpose()?.unwrap_or_default();
    train(&mut run, &mut log, &checkpoint, Duration::from_secs(args.checkpoint_every))?;
    run.save_adapter(output)?;
    // One that cannot be removed only makes the same command finish sooner.
    let _ = std::fs::remove_file(&checkpoint);
    log.losses.plot().inspect(|plot| report!("{plot}"));
    report!("wrote {}; use it with --lora", output.display());
    Ok(())
}

/// The log must not end up under the adapter's name or the checkpoint's, which need not exist yet.
fn check_log<'a>(
    log: &Path,
    output: Option<&Path>,
    inputs: impl Iterator<Item = &'a PathBuf>,
) -> Result<Destination> {
    let destination = Destination::check(log, Kind::LossLog, inputs)?;
    let resolved = |path: &Path| {
        Some(std::path::absolute(path).ok()?.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    let mut taken =
        output.into_iter().flat_map(|output| [output.into(), output.with_added_extension("checkpoint")]);
    ensure!(
        taken.all(|path: PathBuf| resolved(&path) != resolved(log)),
        "{} is the adapter or its checkpoint; give --loss-log another name",
        log.display()
    );
    Ok(destination)
}

fn print_plan(out: &mut impl Write, plan: &FinetunePlan, device: &str) -> Result<()> {
    writeln!(out, "The first example as the model sees it. What is ⟦in these brackets⟧ is learned.\n")?;
    // A data set must not be able to command the terminal.
    let visible = |c: char| match c.is_control() && !matches!(c, '\n' | '\t') {
        true => c.escape_debug().to_string(),
        false => c.to_string(),
    };
    for (sequence, label) in plan.first_example.iter().zip(["chosen", "rejected"]) {
        if plan.first_example.len() > 1 {
            writeln!(out, "{label}:")?;
        }
        for (text, is_learned) in sequence {
            let (text, [open, close]) = (
                String::from_iter(text.chars().map(visible)),
                if *is_learned { ["⟦", "⟧"] } else { [""; 2] },
            );
            write!(out, "{open}{text}{close}")?;
        }
        writeln!(out, "\n")?;
    }
    writeln!(out, "examples: {} to train on, {} held out", plan.examples, plan.held_out)?;
    writeln!(out, "tokens:   {} in an epoch, {} of them learned", plan.tokens, plan.learned_tokens)?;
    writeln!(out, "steps:    {}, with batches of up to {} tokens", plan.steps, plan.context)?;
    let recomputing = match plan.recomputed_layers {
        0 => String::new(),
        count => format!(", with {count} layers recomputed to fit"),
    };
    Ok(writeln!(out, "memory:   {} MiB on {device}{recomputing}", plan.bytes.div_ceil(1 << 20))?)
}

/// Shows a bar on a terminal. Anywhere else, standard output gets a line for each step.
fn train(run: &mut Finetune, log: &mut Log, checkpoint: &Path, interval: Duration) -> Result<()> {
    let style =
        ProgressStyle::with_template("step {pos}/{len} {wide_bar} {msg}").expect("the template is valid");
    let bar = ProgressBar::new(run.steps() as u64).with_style(style).with_finish(ProgressFinish::AndClear);
    // A reader that goes away must not end the training.
    let print = |line: String| bar.suspend(|| drop(writeln!(stdout(), "{line}")));
    let print_held_out = |run: &mut Finetune, log: &mut Log| -> Result<()> {
        if let Some(loss) = run.held_out_loss()? {
            print(format!("held-out loss {loss:.4} after step {}", run.steps_done()));
            log.held_out(run.steps_done(), loss);
        }
        Ok(())
    };
    print_held_out(run, log)?;
    let (mut saved, mut recent) = (Instant::now(), None::<(f64, f64)>);
    while let (start, Some(step)) = (Instant::now(), run.step()?) {
        let (done, seconds) = (run.steps_done(), start.elapsed().as_secs_f64());
        log.step(done, &step, seconds);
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
            print_held_out(run, log)?;
        }
        if saved.elapsed() >= interval && done < run.steps() {
            run.save_checkpoint(checkpoint)?;
            saved = Instant::now();
        }
    }
    recent.inspect(|(loss, _)| report!("the loss of the last steps was {loss:.4}"));
    Ok(())
}
