//! What a back end provides: a device, a model's weights on it, and plans that run steps there.

mod asynchronous;
mod cache_access;
mod executor;
mod host;
mod out_prod;
mod peers;
mod split;
mod training;

use std::sync::Arc;
use std::time::Duration;

pub use asynchronous::{AsyncExecutor, Forwarded};
pub use cache_access::{CacheAccess, CachePart};
pub use executor::{Counters, DeviceRows, Executor, Resident, Task};
pub use host::{Host, HostExecutor};
pub use out_prod::{Measurement, OutProd, Strided};
pub use peers::{Health, Peers};
pub(crate) use peers::{inboxes, spin_for};
use serde::{Deserialize, Serialize};
pub use split::SplitBackend;
pub use training::{Batch, Example, NO_TARGET, Trainer, TrainingState, Update};

use crate::error::{Error, Result};
use crate::ir::{Graph, Profile};
use crate::passes::{Offload, Split};
use crate::step::Limits;

#[derive(Clone, Debug)]
pub struct Device {
    /// As `ops -b` spells it: `CPU`, `CUDA0`, `reference`.
    pub name: String,
    pub description: String,
}

/// Bytes of a device's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryNeeds {
    pub weights: u64,
    /// The KV cache and recurrent state.
    pub caches: u64,
    /// The arena that all plans share, logits included.
    pub scratch: u64,
}

/// What one of several ranks needs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    pub device: String,
    pub needs: MemoryNeeds,
    /// What the rank can still allocate, where that is known.
    pub free: Option<u64>,
}

impl Share {
    pub fn total(shares: &[Self]) -> MemoryNeeds {
        let sum = |part: fn(&MemoryNeeds) -> u64| shares.iter().map(|share| part(&share.needs)).sum();
        MemoryNeeds {
            weights: sum(|it| it.weights),
            caches: sum(|it| it.caches),
            scratch: sum(|it| it.scratch),
        }
    }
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

    /// The same dry run for each rank, if it has several.
    fn shares(&self, _graph: &Graph, _offload: Option<Offload>, _limits: &Limits) -> Result<Vec<Share>> {
        Ok(Vec::new())
    }

    /// Loads one rank's graph. All ranks call this at the same time.
    fn load_rank(&self, _graph: Arc<Graph>, _peers: Arc<Peers>) -> Result<Arc<dyn Resident>> {
        Err(Error::Unsupported(format!(
            "{} cannot share a model with other devices; use GPUs",
            self.device().name
        )))
    }

    /// Whether it is meant to have training's operations, so that their absence is a fault.
    fn trains(&self) -> bool {
        true
    }

    /// A dry run of [`trainer`](Self::trainer): the bytes that it would take.
    fn training_bytes(&self, _graph: Arc<Graph>, _tokens: usize) -> Result<u64> {
        Err(cannot_train(self.device()))
    }

    /// Loads a graph of [`Graph::for_training`] and reserves all that steps of up to `tokens` need.
    fn trainer(&self, _graph: Arc<Graph>, _tokens: usize) -> Result<Box<dyn Trainer>> {
        Err(cannot_train(self.device()))
    }

    /// A dry run of [`load_split`](Self::load_split).
    fn split_needs(&self, _split: Split, _limits: &Limits) -> Result<MemoryNeeds> {
        Err(cannot_split(self.device()))
    }

    /// Loads the device's side of a split. Its executors run the whole model, with the help of `host`, or
    /// with `peers` one rank's part of it.
    fn load_split(
        &self,
        _split: Split,
        _host: Host,
        _peers: Option<Arc<Peers>>,
    ) -> Result<Arc<dyn Resident>> {
        Err(cannot_split(self.device()))
    }

    /// Loads a graph, except for what `offload` leaves to `host`.
    fn load_beside(&self, graph: &Graph, offload: Offload, host: &dyn Backend) -> Result<Arc<dyn Resident>> {
        let split = Split::new(graph, offload);
        let host = Host::load(host, &split)?;
        self.load_split(split, host, None)
    }

    /// Loads the host's side of a split. An executor runs all of these graphs, one at a time, in one arena.
    fn load_subgraphs(&self, _graphs: Vec<Arc<Graph>>) -> Result<Arc<dyn Resident>> {
        Err(Error::Unsupported(format!("{} cannot be the host of a split model", self.device().name)))
    }
}

/// A back end that can also run an OUT_PROD outside any graph. Only `dacapo ops` needs that.
pub trait OutProdBackend: Backend {
    fn out_prod(&self, product: &OutProd) -> Result<Vec<f32>>;

    /// Repeats it for about `duration`. Timings of other implementations may follow, for comparison.
    fn time_out_prod(&self, product: &OutProd, duration: Duration) -> Result<Vec<Measurement>> {
        Ok(vec![Measurement::time("", duration, || self.out_prod(product).map(|_| 1))?])
    }
}

fn cannot_train(device: Device) -> Error {
    Error::Unsupported(format!("{} cannot train; use the CPU or one GPU as --device", device.name))
}

fn cannot_split(device: Device) -> Error {
    Error::Unsupported(format!("{} cannot share a model with the CPU; drop -ngl and -ncmoe", device.name))
}
