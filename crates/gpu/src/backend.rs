use std::sync::{Arc, Mutex};
use std::time::Duration;

use dacapo_graph::{
    Backend, Device, Executor, Graph, Host, Limits, Measurement, MemoryNeeds, OutProd, OutProdBackend,
    Profile, Resident, Result, Split, Trainer,
};

use crate::Target;
use crate::driver::cuda::Cuda;
use crate::driver::hip::Hip;
use crate::driver::{Allocation, Card, Driver, allocated_bytes};
use crate::plan::program::Program;
use crate::runtime::executor::{GpuExecutor, Sizes};
use crate::runtime::lone_product::LoneProduct;
use crate::runtime::repack;
use crate::runtime::streaming::PinnedWeights;
use crate::runtime::training::GpuTrainer;

/// What kernels, graphs and the staging of weights may take, of which no plan knows.
const RESERVED_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Replay each plan as one graph. Otherwise the same launches are issued one by one.
    pub graphs: bool,
}

pub struct Gpu {
    card: Arc<Card>,
    options: Options,
}

impl Gpu {
    /// The first CUDA device. With `DACAPO_PORTABLE=1` it runs the kernels that all other cards do.
    pub fn cuda(options: Options) -> Result<Self> {
        let portable = std::env::var_os("DACAPO_PORTABLE").is_some_and(|value| value == "1");
        Ok(Self::new(Cuda::open(portable)?, options))
    }

    /// The first AMD GPU.
    pub fn hip(options: Options) -> Result<Self> {
        Ok(Self::new(Hip::open()?, options))
    }

    /// Whether an NVIDIA driver is installed, so that a failure to open it is worth a word.
    pub fn has_cuda_driver() -> bool {
        Cuda::is_installed()
    }

    /// Likewise for AMD's runtime.
    pub fn has_hip_runtime() -> bool {
        Hip::is_installed()
    }

    pub fn target(&self) -> &Target {
        self.card.driver.target()
    }

    /// Runs `target`'s launches on the host, slowly. It pretends to have only `multiprocessors`.
    #[cfg(feature = "emulation")]
    pub fn emulated(target: Target, multiprocessors: usize, cache: &std::path::Path) -> Self {
        let target = Target { multiprocessors, ..target };
        Self::new(crate::driver::emulator::Emulator::new(target, cache), Options { graphs: true })
    }

    fn new(driver: impl Driver + 'static, options: Options) -> Self {
        Self { card: Arc::new(Card::new(Arc::new(driver))), options }
    }
}

impl Backend for Gpu {
    fn device(&self) -> Device {
        self.card.driver.device()
    }

    fn free_memory(&self) -> Option<u64> {
        self.card.driver.free_memory()
    }

    fn shares_host_memory(&self) -> bool {
        self.card.driver.shares_host_memory()
    }

    fn preferred_micro_batch(&self, profile: Profile) -> Option<usize> {
        self.target().preferred_micro_batch(profile)
    }

    fn driver_bytes(&self) -> u64 {
        // Mostly a stack for every thread that the card can hold. An H100's context takes 527 MiB.
        (264 + 2 * self.target().multiprocessors as u64) << 20
    }

    fn committed_bytes(&self) -> u64 {
        self.driver_bytes() + RESERVED_BYTES + allocated_bytes()
    }

    fn memory_needs(&self, graph: &Graph, limits: &Limits) -> Result<MemoryNeeds> {
        self.needs(&Program::whole(Arc::new(graph.clone())), limits)
    }

    fn load(&self, graph: Arc<Graph>) -> Result<Arc<dyn Resident>> {
        self.upload(Program::whole(graph), None)
    }

    fn split_needs(&self, split: Split, limits: &Limits) -> Result<MemoryNeeds> {
        self.needs(&Program::split(split), limits)
    }

    fn load_split(&self, split: Split, host: Host) -> Result<Arc<dyn Resident>> {
        self.upload(Program::split(split), Some(host))
    }

    fn trainer(&self, graph: Arc<Graph>, tokens: usize) -> Result<Box<dyn Trainer>> {
        Ok(Box::new(GpuTrainer::new(self.card.clone(), self.options, graph, tokens)?))
    }
}

impl OutProdBackend for Gpu {
    fn out_prod(&self, product: &OutProd) -> Result<Vec<f32>> {
        LoneProduct::new(&self.card, product)?.run()
    }

    fn time_out_prod(&self, product: &OutProd, duration: Duration) -> Result<Vec<Measurement>> {
        LoneProduct::new(&self.card, product)?.time(duration)
    }
}

impl Gpu {
    fn needs(&self, program: &Program, limits: &Limits) -> Result<MemoryNeeds> {
        let sizes = Sizes::new(program, self.card.driver.target(), limits)?;
        Ok(MemoryNeeds {
            weights: program.fullest().weights.bytes() as u64,
            caches: sizes.caches as u64,
            scratch: sizes.scratch() as u64,
        })
    }

    fn upload(&self, program: Program, host: Option<Host>) -> Result<Arc<dyn Resident>> {
        let (card, weights) = (self.card.clone(), repack::upload(&self.card, program.fullest())?);
        Ok(Arc::new(Loaded { card, options: self.options, program, weights, host, pinned: Mutex::default() }))
    }
}

pub struct Loaded {
    pub card: Arc<Card>,
    pub options: Options,
    pub program: Program,
    pub weights: Allocation,
    pub host: Option<Host>,
    /// Made by the first executor whose steps are long enough to stream.
    pub pinned: Mutex<Option<Arc<PinnedWeights>>>,
}

impl Resident for Loaded {
    fn executor(self: Arc<Self>, limits: Limits) -> Result<Box<dyn Executor>> {
        Ok(Box::new(GpuExecutor::new(self, limits)?))
    }
}
