//! The little that a device has to do: hold memory, load kernels, and run lists of calls.

pub mod compiler;
pub mod cuda;
mod disk_cache;
#[cfg(feature = "emulation")]
pub mod emulator;
pub mod hip;
pub mod progress;
mod stream_queue;

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use dacapo_graph::{Device, Error, Result};
use rayon::prelude::*;

use crate::Target;
use crate::codegen::kernel::Kernel;
use crate::plan::launch::{Launch, Place, Word};

/// What a session leaves free for kernels, graphs and the staging of weights.
const RESERVED_BYTES: u64 = 256 << 20;

/// A driver's handle of a loaded kernel. It stays valid for as long as the driver.
#[derive(Clone, Copy, Debug)]
pub struct Function(usize);

/// A queue's handle of a list of calls that it can replay as one.
#[derive(Clone, Copy, Debug)]
pub struct CommandGraph(usize);

/// A launch with all its addresses known.
#[derive(Clone)]
pub struct Call {
    function: Function,
    grid: [u32; 3],
    threads: u32,
    shared_bytes: u32,
    words: Vec<u64>,
}

impl Call {
    pub fn bind(launch: &Launch, function: Function, base: impl Fn(Place) -> u64, stamp: u64) -> Self {
        let word = |word: &Word| match *word {
            Word::Pointer(pointer) => base(pointer.place) + pointer.offset as u64,
            Word::Bits(bits) => bits,
            Word::Timestamp => stamp,
        };
        let narrow = |count: usize| u32::try_from(count).expect("lowering checks that a launch fits");
        Self {
            function,
            grid: launch.grid.map(narrow),
            threads: narrow(launch.kernel.threads + launch.kernel.producer_threads),
            shared_bytes: narrow(launch.kernel.shared_bytes),
            words: launch.words.iter().map(word).collect(),
        }
    }
}

/// A batch of F32 products as a vendor's library takes it: `out[m, n]` from `a[m, k]` and `b`, `m` fastest.
#[derive(Clone, Copy)]
pub struct Sgemm {
    /// Of `a`, `b` and the result.
    pub addresses: [u64; 3],
    /// Of the same three, in values from entry to entry.
    pub strides: [i64; 3],
    /// `m`, `n` and `k`.
    pub sizes: [i32; 3],
    pub b_pitch: i32,
    /// Otherwise they are of `k`.
    pub b_has_rows_of_n: bool,
    pub count: i32,
}

impl Sgemm {
    /// Each by itself.
    pub fn entries(self) -> impl Iterator<Item = Self> {
        (0..i64::from(self.count)).map(move |entry| {
            let addresses =
                [0, 1, 2].map(|side| self.addresses[side] + 4 * (entry * self.strides[side]) as u64);
            Self { addresses, count: 1, ..self }
        })
    }
}

pub trait Driver: Send + Sync {
    fn device(&self) -> Device;
    fn target(&self) -> &Target;
    fn free_memory(&self) -> Option<u64>;
    fn shares_host_memory(&self) -> bool {
        false
    }
    fn allocate(&self, bytes: usize) -> Result<u64>;
    fn free(&self, address: u64);
    /// Page-locked memory of the host, for [`Queue::copy_aside`].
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
    /// Each call may start while the one before it still runs, and waits for it by itself.
    fn launch(&mut self, calls: &[Call]) -> Result<()>;
    fn record(&mut self, calls: &[Call]) -> Result<CommandGraph>;
    /// Likewise through the vendor's library, if that is installed. The first product also runs now.
    fn record_gemms(&mut self, _gemms: &[Sgemm]) -> Result<Option<CommandGraph>> {
        Ok(None)
    }
    fn replay(&mut self, recording: CommandGraph) -> Result<()>;
    /// Waits for all work. The result is aligned to eight bytes.
    fn download(&mut self, from: u64, bytes: usize) -> Result<&[u8]>;
    /// Likewise, but replays `next` as soon as the bytes are on their way, and does not wait for that.
    fn download_before(&mut self, from: u64, bytes: usize, next: CommandGraph) -> Result<&[u8]>;
    /// Copies between the device and pinned memory, in either direction. The copy waits for all work
    /// so far, but later work runs beside it until [`join`](Self::join).
    fn copy_aside(&mut self, to: u64, from: u64, bytes: usize) -> Result<()>;
    /// Makes later work, and `finish`, wait for the copies so far. The host does not wait here.
    fn join(&mut self) -> Result<()>;
    fn finish(&mut self) -> Result<()>;
}

/// The bytes of all live [`Allocation`]s.
static ALLOCATED: AtomicU64 = AtomicU64::new(0);

/// The device memory that this process has allocated, through whichever [`Card`].
pub fn allocated_bytes() -> u64 {
    ALLOCATED.load(Relaxed)
}

/// Device memory that is freed when dropped.
pub struct Allocation {
    pub address: u64,
    pub bytes: usize,
    driver: Arc<dyn Driver>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.driver.free(self.address);
        ALLOCATED.fetch_sub(self.bytes as u64, Relaxed);
    }
}

/// Page-locked host memory that is freed when dropped.
pub struct PinnedAllocation {
    pub address: u64,
    driver: Arc<dyn Driver>,
}

impl Drop for PinnedAllocation {
    fn drop(&mut self) {
        self.driver.free_pinned(self.address);
    }
}

type Loading = Arc<OnceLock<Result<Function, String>>>;

/// A driver and the kernels that it has loaded.
pub struct Card {
    pub driver: Arc<dyn Driver>,
    loaded: Mutex<HashMap<Kernel, Loading>>,
}

impl Card {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        Self { driver, loaded: Mutex::default() }
    }

    pub fn check_room(&self, bytes: usize) -> Result<()> {
        match self.driver.free_memory() {
            Some(free) if free < bytes as u64 => {
                Err(Error::OutOfMemory { device: self.driver.device().name, needed: bytes as u64, free })
            }
            _ => Ok(()),
        }
    }

    pub fn allocate(&self, bytes: usize) -> Result<Allocation> {
        let address =
            self.driver.allocate(bytes.max(1)).or_else(|error| self.check_room(bytes).and(Err(error)))?;
        ALLOCATED.fetch_add(bytes as u64, Relaxed);
        Ok(Allocation { address, bytes, driver: self.driver.clone() })
    }

    pub fn allocate_pinned(&self, bytes: usize) -> Result<PinnedAllocation> {
        Ok(PinnedAllocation {
            address: self.driver.allocate_pinned(bytes.max(1))?,
            driver: self.driver.clone(),
        })
    }

    /// `base` gets a launch's index. With `stamps`, launch `i` notes its start in entry `i` there.
    pub fn calls(
        &self,
        launches: &[Launch],
        base: impl Fn(usize, Place) -> u64,
        stamps: Option<&Allocation>,
    ) -> Result<Vec<Call>> {
        let functions = self.functions(launches.iter().map(|launch| &launch.kernel))?;
        let stamp = |index: usize| stamps.map_or(0, |stamps| stamps.address + 8 * index as u64);
        let launches = launches.iter().zip(functions).enumerate();
        Ok(launches
            .map(|(index, (launch, function))| {
                Call::bind(launch, function, |place| base(index, place), stamp(index))
            })
            .collect())
    }

    /// The function of each kernel. New ones are compiled side by side.
    pub fn functions<'a>(&self, kernels: impl Iterator<Item = &'a Kernel> + Clone) -> Result<Vec<Function>> {
        let load = |kernel: &'a Kernel| {
            let loading = self
                .loaded
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(kernel.clone())
                .or_default()
                .clone();
            let function =
                loading.get_or_init(|| self.driver.load(kernel).map_err(|error| error.to_string()));
            Ok((kernel, function.clone().map_err(Error::Device)?))
        };
        let distinct: Vec<_> = kernels.clone().collect::<HashSet<_>>().into_iter().collect();
        let functions: HashMap<_, _> =
            distinct.into_par_iter().with_max_len(1).map(load).collect::<Result<_>>()?;
        Ok(kernels.map(|kernel| functions[kernel]).collect())
    }
}
