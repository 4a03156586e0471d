//! A loaded model, and the executors that run its steps.

use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::sampling::{Draw, Drawn};
use crate::step::{Limits, Step};

/// Running totals of an executor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub steps: u64,
    pub plans_built: u64,
    /// Replays of a device graph. Back ends without such graphs leave it at zero.
    pub graph_launches: u64,
}

/// One entry of a plan: a kernel launch, or a piece of work for the CPU's threads.
#[derive(Clone, Debug)]
pub struct Task {
    /// The [`Op::name`](crate::Op::name) of every operation that it covers.
    pub ops: Vec<&'static str>,
    /// The kernel and its sizes, for people.
    pub detail: String,
    /// What it has to read and write at least.
    pub bytes: u64,
    /// Its mean share of a step, if it was timed.
    pub time: Option<Duration>,
}

/// A model's weights on a device.
pub trait Resident: Send + Sync {
    /// Reserves caches and an arena, so that no step within `limits` can run out of memory.
    fn executor(self: Arc<Self>, limits: Limits) -> Result<Box<dyn Executor>>;
}

/// Caches, and plans that are built on first use and then replayed.
pub trait Executor: Send {
    /// Runs a step to its end and returns its logits, `[step.outputs(), graph.output_width()]`.
    fn run(&mut self, step: Step<'_>) -> Result<&[f32]>;

    /// Likewise for a graph with an [`Op::Input`](crate::Op::Input), which has a row in `input` for each token.
    fn run_on(&mut self, _step: Step<'_>, _input: &[f32]) -> Result<&[f32]> {
        Err(Error::Unsupported("this device cannot run a part of another's model".into()))
    }

    /// The most rows that [`draw`](Self::draw) takes: none, unless that beats reading the logits.
    fn most_draws(&self) -> usize {
        0
    }

    /// Runs a step and draws a token below [`Graph::vocabulary`] from each row of its logits. It may
    /// overwrite the entries that follow a span within its last page.
    fn draw(&mut self, _step: Step<'_>, _draws: &[Draw]) -> Result<Vec<Drawn>> {
        Err(Error::Step("this device draws no tokens".into()))
    }

    /// Lists the plan of a step, timed over `repeats` runs of it. With none, nothing runs.
    fn profile(&mut self, step: Step<'_>, repeats: usize) -> Result<Vec<Task>>;

    fn counters(&self) -> Counters;

    /// Takes the memory that is so far only reserved, where the system tells the two apart.
    fn claim_memory(&mut self) {}
}
