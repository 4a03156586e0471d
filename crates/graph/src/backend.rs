//! What a back end provides: a device, a model's weights on it, and plans that run steps there.

use std::sync::Arc;
use std::time::Duration;

use crate::{
    Draw, Drawn, Error, Graph, Host, Limits, OutProd, Profile, Repeated, Result, Split, Step, Trainer,
};

#[derive(Clone, Debug)]
pub struct Device {
    /// As `ops -b` spells it: `CPU`, `CUDA0`, `reference`.
    pub name: String,
    pub description: String,
}

/// Bytes of a device's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryNeeds {
    pub weights: u64,
    /// Keys, values and recurrent state.
    pub caches: u64,
    /// The arena that all plans share, logits included.
    pub scratch: u64,
}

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

pub trait Backend: Send + Sync {
    fn device(&self) -> Device;

    /// The bytes that can still be allocated, where that is known.
    fn free_memory(&self) -> Option<u64>;

    /// Whether what it allocates is taken from the host's memory, as on an integrated GPU.
    fn shares_host_memory(&self) -> bool {
        false
    }

    /// The micro-batch that this device runs such a model best at, if it has a preference.
    fn preferred_micro_batch(&self, profile: Profile) -> Option<usize>;

    /// What the device's driver takes for this process, whatever the model. It is not among the free bytes.
    fn driver_bytes(&self) -> u64 {
        0
    }

    /// What this process has taken of the device or must leave for its driver, over all models.
    fn committed_bytes(&self) -> u64 {
        0
    }

    /// A dry run of loading: nothing is allocated.
    fn memory_needs(&self, graph: &Graph, limits: &Limits) -> Result<MemoryNeeds>;

    /// Puts the weights on the device, in the one layout that all plans use.
    fn load(&self, graph: Arc<Graph>) -> Result<Arc<dyn Resident>>;

    /// Loads a graph of [`Graph::for_training`] and reserves all that steps of up to `tokens` need.
    fn trainer(&self, _graph: Arc<Graph>, _tokens: usize) -> Result<Box<dyn Trainer>> {
        Err(Error::Unsupported(format!("{} cannot train; use another --device", self.device().name)))
    }

    /// Computes a product by itself, as checks and benchmarks do.
    fn out_prod(&self, _product: &OutProd) -> Result<Vec<f32>> {
        Err(Error::Unsupported(format!("{} has no {}", self.device().name, OutProd::NAME)))
    }

    /// Repeats a product for about `duration`. Other ways to compute it may follow, for comparison.
    fn time_out_prod(&self, product: &OutProd, duration: Duration) -> Result<Vec<Repeated>> {
        Ok(vec![Repeated::time("", duration, || self.out_prod(product).map(|_| 1))?])
    }

    /// A dry run of [`load_split`](Self::load_split).
    fn split_needs(&self, _split: Split, _limits: &Limits) -> Result<MemoryNeeds> {
        Err(cannot_split(self.device()))
    }

    /// Loads the device's side of a split. Its executors run the whole model, with the help of `host`.
    fn load_split(&self, _split: Split, _host: Host) -> Result<Arc<dyn Resident>> {
        Err(cannot_split(self.device()))
    }
}

fn cannot_split(device: Device) -> Error {
    Error::Unsupported(format!("{} cannot share a model with the CPU; drop -ngl and -ncmoe", device.name))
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
