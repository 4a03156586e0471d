//! A loaded model, and the executors that run its steps.

use std::sync::Arc;
use std::time::Duration;

use super::asynchronous::AsyncExecutor;
use super::cache_access::CacheAccess;
use crate::error::{Error, Result};
use crate::ir::{Entry, InputId};
use crate::step::{Limits, Rewind, Step};

/// Running totals of an executor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub steps: u64,
    pub plans_built: u64,
    /// Replays of a device graph. Back ends without such graphs leave it at zero.
    pub graph_launches: u64,
    /// Steps that were submitted before the readings of the step before them had been waited for.
    pub steps_run_ahead: u64,
}

/// One entry of a plan: a kernel launch, or a piece of work for the CPU's threads.
#[derive(Clone, Debug)]
pub struct Task {
    /// The [`Op::name`](crate::Op::name) of every operation that it covers.
    pub ops: Vec<&'static str>,
    /// The kernel and its sizes, for people.
    pub detail: String,
    /// The minimum number of bytes that it reads and writes.
    pub bytes: u64,
    /// Its mean time in a step, if it was timed.
    pub time: Option<Duration>,
}

/// Values in a device's memory.
#[derive(Clone, Copy, Debug)]
pub struct DeviceRows {
    pub address: u64,
    pub bytes: usize,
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

    /// The same for either entry of the graph.
    fn run_entry(&mut self, entry: Entry, step: Step<'_>) -> Result<&[f32]> {
        match entry {
            Entry::Model => self.run(step),
            Entry::DraftHead => Err(Error::Unsupported("this device cannot run a draft head".into())),
        }
    }

    /// Runs one of the graphs of [`Backend::load_subgraphs`](crate::Backend::load_subgraphs). `input` has a row
    /// for each token, which its [`Op::Input`](crate::Op::Input) reads.
    fn run_subgraph(&mut self, _subgraph: usize, _step: Step<'_>, _input: &[f32]) -> Result<&[f32]> {
        Err(Error::Unsupported("this device cannot be the host of a split model".into()))
    }

    /// Runs a step to its end, and leaves its logits on the device. Where they would not cross a bus anyway, it runs
    /// nothing and returns `None`.
    fn run_on_device(&mut self, _step: Step<'_>) -> Result<Option<DeviceRows>> {
        Ok(None)
    }

    /// Runs a step whose rows of `input` are those logits, of another executor of this device that has run nothing since.
    fn run_with_input(&mut self, _step: Step<'_>, _input: InputId, _rows: DeviceRows) -> Result<&[f32]> {
        Err(Error::Unsupported("this device keeps no logits for another executor".into()))
    }

    /// Takes recurrent state back to within spans of the last step, if [`Limits::can_rewind`] holds for that. Only
    /// the recurrences run again, from the inputs that they had, so no matrix is read. It spoils the step's logits.
    fn rewind(&mut self, _spans: &[Rewind]) -> Result<()> {
        Err(Error::Unsupported("this device cannot rewind recurrent state; use --spec-type none".into()))
    }

    /// Present if the device samples for itself, which it does where that is faster than reading the logits back.
    fn asynchronous(&mut self) -> Option<&mut dyn AsyncExecutor> {
        None
    }

    /// Present if the caches can be read and written from outside a step.
    fn cache_access(&mut self) -> Option<&mut dyn CacheAccess> {
        None
    }

    /// Lists the tasks of a step, timed over `repeats` runs of it. With zero repeats, nothing runs.
    fn profile(&mut self, step: Step<'_>, repeats: usize) -> Result<Vec<Task>>;

    fn counters(&self) -> Counters;

    /// Commits the memory that is so far only reserved, on systems that allocate pages on first use.
    fn claim_memory(&mut self) {}
}
