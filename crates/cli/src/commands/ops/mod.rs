mod report;

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use dacapo::{Device, DeviceInfo};
use dacapo_conformance::ops::{self, Check};
use regex_automata::meta::Regex;

use crate::options;
use report::{Format, Outcome, Report};

const TIME_FOR_EACH: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    /// What to do with each case
    #[arg(default_value = "test")]
    mode: Mode,
    /// Only these operations, such as ADD,MUL_MAT, or whole cases as they are printed
    #[arg(short = 'o', value_name = "OP,...")]
    ops: Option<String>,
    /// CPU, CUDA0, HIP0 or Vulkan0
    #[arg(short = 'b', long = "device", value_name = "DEVICE", default_value = "auto")]
    device: Device,
    /// Only cases whose parameters match
    #[arg(short = 'p', value_name = "REGEX", value_parser = regex)]
    params: Option<Regex>,
    /// Only cases of little work, as suits a run under a sanitizer
    #[arg(long)]
    small: bool,
    /// The form of the results
    #[arg(long, value_name = "FORMAT", default_value = "console")]
    output: Format,
    /// List the operations and run nothing
    #[arg(long)]
    list_ops: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum Mode {
    /// Compare its results with the reference back end's
    Test,
    /// Time it
    Perf,
    /// Compare its gradient with finite differences
    Grad,
}

fn regex(text: &str) -> Result<Regex, String> {
    Regex::new(text).map_err(|error| error.syntax_error().map_or(error.to_string(), ToString::to_string))
}

pub fn run(args: Args) -> Result<()> {
    let mut cases = select(&args)?;
    if args.list_ops {
        let names: BTreeSet<_> = cases.iter().map(|case| case.op()).collect();
        return Ok(names.iter().try_for_each(|name| writeln!(std::io::stdout(), "{name}"))?);
    }
    let (backend, device, notes) =
        args.device.internal_backend(cases.iter().all(|case| case.is_training()))?;
    options::print_notes(&notes);
    let skipped = cases.extract_if(.., |case| case.is_training() && !backend.trains()).count();
    ensure!(
        !cases.is_empty(),
        "these cases are training's, and {} cannot train; choose another device",
        device.name
    );
    if skipped > 0 {
        options::print_notes(&[format!(
            "skipping {skipped} cases of training, which {} cannot do",
            device.name
        )]);
    }
    let mut report = Report::start(args.output, args.mode, &device)?;

    let threads = if args.mode == Mode::Perf { 1 } else { threads_for(&device) };
    let outcome = |case: &dyn Check| match args.mode {
        Mode::Test | Mode::Grad => case.test(&*backend).map(Outcome::Tested),
        Mode::Perf => case.time(&*backend, TIME_FOR_EACH).map(Outcome::Timed),
    };
    run_each(&cases, threads, outcome, |case, outcome| report.add(case, &outcome))?;
    report.finish()
}

/// A GPU's cases mostly wait for kernels to compile. The CPU's already keep every core busy.
pub fn threads_for(device: &DeviceInfo) -> usize {
    if device.device.is_gpu() { thread::available_parallelism().map_or(1, usize::from) } else { 1 }
}

/// Runs the cases side by side, and hands each result to `take` as soon as it is known.
pub fn run_each<T: Send>(
    cases: &[Box<dyn Check>],
    threads: usize,
    run: impl Fn(&dyn Check) -> T + Sync,
    mut take: impl FnMut(&(dyn Check + 'static), T) -> Result<()>,
) -> Result<()> {
    let waiting = Mutex::new(cases.iter().map(Box::as_ref));
    let (next, run) = (|| waiting.lock().ok()?.next(), &run);
    thread::scope(|scope| {
        let (sender, finished) = mpsc::channel();
        for sender in std::iter::repeat_n(sender, threads) {
            scope.spawn(move || std::iter::from_fn(next).all(|case| sender.send((case, run(case))).is_ok()));
        }
        finished.into_iter().try_for_each(|(case, result)| take(case, result))
    })
}

fn select(args: &Args) -> Result<Vec<Box<dyn Check>>> {
    let mut cases = match args.mode {
        Mode::Test => ops::all_tests(),
        Mode::Perf => ops::all_benchmarks(),
        Mode::Grad => ops::gradients(),
    };
    if let Some(list) = &args.ops {
        let names = split_outside_parentheses(list);
        let is_named = |case: &(dyn Check + 'static), name: &str| {
            case.op().eq_ignore_ascii_case(name) || case.to_string() == name
        };
        for name in &names {
            let is_known = cases.iter().any(|case| is_named(&**case, name));
            ensure!(is_known, "there is no case for {name:?} in this mode; --list-ops shows the operations");
        }
        cases.retain(|case| names.iter().any(|name| is_named(&**case, name)));
    }
    cases.retain(|case| args.params.as_ref().is_none_or(|pattern| pattern.is_match(&case.params())));
    cases.retain(|case| case.is_small() || !args.small);
    ensure!(!cases.is_empty(), "no case is left; loosen -o, -p or --small");
    Ok(cases)
}

fn split_outside_parentheses(list: &str) -> Vec<&str> {
    let mut inside = false;
    let separates = |character| {
        inside = character == '(' || (inside && character != ')');
        character == ',' && !inside
    };
    list.split(separates).map(str::trim).collect()
}
