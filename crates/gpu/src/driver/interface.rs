//! The little that a driver has to do: hold memory, load kernels, and run lists of calls.

use std::sync::Arc;

use dacapo_graph::{Error, Peers, Result};

use super::collective::{Collective, Communicator};
use crate::plan::argument::Word;
use crate::plan::launch::{Kernel, Launch};
use crate::plan::region::Region;
use crate::select::Target;
use crate::select::config::KernelConfig;

/// What a session leaves free for kernels, command graphs and the staging of weights, of which no plan knows.
pub const RESERVED_BYTES: u64 = 256 << 20;

/// A driver's handle of a loaded kernel. It stays valid for as long as the driver.
#[derive(Clone, Copy, Debug)]
pub struct Function(pub(super) usize);

/// A queue's handle of a list of calls that it replays as one, such as a CUDA graph.
#[derive(Clone, Copy, Debug)]
pub struct CommandGraph(pub(super) usize);

/// More GPUs than a machine has.
pub(super) const MAX_DEVICES: usize = 64;

/// A launch with all its addresses known.
#[derive(Clone)]
pub enum Call {
    Kernel(KernelCall),
    Collective(Arc<dyn Communicator>, Collective),
}

#[derive(Clone)]
pub struct KernelCall {
    pub(super) function: Function,
    pub(super) grid: [u32; 3],
    pub(super) threads: u32,
    pub(super) shared_bytes: u32,
    pub(super) words: Vec<u64>,
    /// Its blocks wait for each other.
    pub(super) is_cooperative: bool,
}

impl Call {
    pub fn bind(
        launch: &Launch,
        function: Function,
        base: impl Fn(Region) -> u64,
        mut next_timestamp: impl FnMut() -> u64,
    ) -> Self {
        let word = |word: &Word| match *word {
            Word::Pointer(pointer) => base(pointer.region) + pointer.offset as u64,
            Word::Bits(bits) => bits,
            Word::Timestamp => next_timestamp(),
        };
        let narrow = |count: usize| u32::try_from(count).expect("lowering checks that a launch fits");
        Self::Kernel(KernelCall {
            function,
            grid: launch.grid.map(narrow),
            threads: narrow(launch.kernel.block.all_threads()),
            shared_bytes: narrow(launch.shared_bytes()),
            words: launch.words.iter().map(word).collect(),
            is_cooperative: launch.kernel.config == KernelConfig::Persistent,
        })
    }
}

pub trait Driver: Send + Sync {
    fn device(&self) -> dacapo_graph::Device;
    /// The device's number among those of its driver.
    fn ordinal(&self) -> usize {
        0
    }
    /// All ranks call this at the same time.
    fn communicator(&self, _peers: &Arc<Peers>) -> Result<Arc<dyn Communicator>> {
        Err(Error::Unsupported("only NVIDIA's GPUs can run -sm tensor or span machines; use one GPU".into()))
    }
    /// Its name and release, for people.
    fn version(&self) -> String;
    fn target(&self) -> &Target;
    fn free_memory(&self) -> Option<u64>;
    fn shares_host_memory(&self) -> bool {
        false
    }
    /// The unit of a profiled step's timestamps.
    fn nanoseconds_per_tick(&self) -> f64 {
        1.0
    }
    /// No copy or kernel reaches across any of the rising offsets `cuts`, so the memory need not be one piece there.
    fn allocate(&self, bytes: usize, cuts: &[usize]) -> Result<u64>;
    fn free(&self, address: u64);
    /// Page-locked memory of the host, for [`Queue::copy_async`].
    fn allocate_pinned(&self, bytes: usize) -> Result<u64>;
    fn free_pinned(&self, address: u64);
    /// Compiles the kernel unless that was done before, and loads it.
    fn load(&self, kernel: &Kernel) -> Result<Function>;
    fn queue(&self) -> Result<Box<dyn Queue>>;
}

/// Work that a device does in order. Dropping it waits for that work.
pub trait Queue: Send {
    /// `bytes` may change as soon as this returns.
    fn upload(&mut self, to: u64, bytes: &[u8]) -> Result<()>;
    /// Under PDL a call may start while the one before it still runs. The kernel then waits for it by itself.
    fn launch(&mut self, calls: &[Call]) -> Result<()>;
    fn record(&mut self, calls: &[Call]) -> Result<CommandGraph>;
    fn replay(&mut self, graph: CommandGraph) -> Result<()>;
    /// Waits for all work. The result is aligned to eight bytes.
    fn download(&mut self, from: u64, bytes: usize) -> Result<&[u8]>;
    /// Queues a download of these addresses, each with its bytes. The one before must have been awaited.
    fn start_download(&mut self, ranges: &[(u64, usize)]) -> Result<()>;
    /// Waits for that download, but for no later work. Its ranges lie end to end, aligned to eight bytes.
    fn await_download(&mut self) -> Result<&[u8]>;
    /// Copies from the memory of this process's devices, in the queue's order.
    fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<()>;
    /// Copies within the device, or between it and pinned memory. The copy waits for all work
    /// so far, but later work runs beside it until [`join_copies`](Self::join_copies).
    fn copy_async(&mut self, to: u64, from: u64, bytes: usize) -> Result<()>;
    /// Makes later work, and `finish`, wait for the copies so far. The host does not wait here.
    fn join_copies(&mut self) -> Result<()>;
    /// Marks the end of all work so far, for another queue of this process. The next in the same `slot`, 0 or 1,
    /// replaces it, and it ends with this queue.
    fn signal(&mut self, slot: usize) -> Result<u64>;
    /// Makes later work wait for another queue's signal. The host does not wait here.
    fn await_signal(&mut self, signal: u64) -> Result<()>;
    fn finish(&mut self) -> Result<()>;
}
