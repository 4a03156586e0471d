//! The GPU as a [`Backend`].

use std::sync::Arc;
use std::time::Duration;

use dacapo_graph::{
    Backend, Error, Graph, Host, Limits, Measurement, MemoryNeeds, OutProd, OutProdBackend, Peers, Profile,
    Resident, Result, Split, Trainer,
};

use crate::driver::cuda::{Cuda, Nccl};
use crate::driver::hip::Hip;
use crate::driver::vulkan::Vulkan;
use crate::driver::{Device, Driver, RESERVED_BYTES};
use crate::generation;
use crate::plan::memory::MemorySizes;
use crate::plan::program::Program;
use crate::runtime::{GpuTrainer, LoadedModel, Options, Rank, StandaloneOutProd, copy_bandwidth};
use crate::select::{Arithmetic, Size, Target};

pub struct Gpu {
    device: Arc<Device>,
    options: Options,
    /// The device's driver if it is NVIDIA's, for comparisons with cuBLAS.
    cuda: Option<Arc<Cuda>>,
}

impl Gpu {
    /// The first CUDA device. `DACAPO_GENERATION` makes it run another generation's kernels.
    pub fn cuda(options: Options) -> Result<Self> {
        Self::cuda_numbered(0, options)
    }

    pub fn cuda_count() -> usize {
        Cuda::count()
    }

    /// The release of NCCL, or how to get it.
    pub fn nccl_version() -> Result<String> {
        Nccl::open().map(Nccl::version)
    }

    pub fn cuda_numbered(ordinal: usize, options: Options) -> Result<Self> {
        let cuda = Arc::new(Cuda::open(ordinal, generation::requested()?.as_deref())?);
        Ok(Self { cuda: Some(cuda.clone()), ..Self::new(cuda, options) })
    }

    /// The first AMD GPU.
    pub fn hip(options: Options) -> Result<Self> {
        Ok(Self::new(Arc::new(Hip::open()?), options))
    }

    /// One of the Vulkan devices, of which discrete GPUs come first and software last. `DACAPO_PORTABLE=1` keeps it
    /// from using cooperative matrices, and `DACAPO_GENERATION=f32` from packed arithmetic too.
    pub fn vulkan(number: usize, options: Options) -> Result<Self> {
        Self::vulkan_with(number, generation::vulkan_arithmetic()?, options)
    }

    pub fn vulkan_with(number: usize, arithmetic: Arithmetic, options: Options) -> Result<Self> {
        Ok(Self::new(Arc::new(Vulkan::open(number, arithmetic)?), options))
    }

    pub fn vulkan_count() -> usize {
        Vulkan::count()
    }

    /// Whether the first of them is a GPU, and not software such as lavapipe.
    pub fn has_vulkan_hardware() -> bool {
        Vulkan::has_hardware()
    }

    /// Whether an NVIDIA driver is installed, so that a failure to open it is worth a word.
    pub fn has_cuda_driver() -> bool {
        Cuda::is_installed()
    }

    /// Whether the machine has one of NVIDIA's GPUs, even if no driver runs it. Only Linux tells.
    pub fn has_nvidia_card() -> bool {
        Cuda::has_card()
    }

    /// Whether AMD's runtime is installed.
    pub fn has_hip_runtime() -> bool {
        Hip::is_installed()
    }

    pub fn target(&self) -> &Target {
        self.device.target()
    }

    pub fn driver_version(&self) -> String {
        self.device.driver.version()
    }

    /// The GPU's size and the capabilities that choose its kernels, for people.
    pub fn kernel_path(&self) -> String {
        let Target { architecture, size, capabilities, .. } = self.target();
        let Size { multiprocessors, gigabytes_per_second, .. } = size;
        let (shared_kib, l2_mib) = (size.shared_bytes >> 10, size.l2_bytes >> 20);
        if let Some(shaders) = self.target().shaders() {
            return format!(
                "{multiprocessors} multiprocessors, {shared_kib} KiB of shared memory, {shaders:?}"
            );
        }
        let memory = match gigabytes_per_second {
            0 => String::new(),
            rate => format!(" {l2_mib} MiB of L2, {rate} GB/s,"),
        };
        format!(
            "{architecture}, {multiprocessors} multiprocessors, {shared_kib} KiB of shared memory,{memory} {capabilities:?}"
        )
    }

    /// The bytes read and written in a second, by copies of `bytes` that go on for about `duration`.
    pub fn copy_bandwidth(&self, bytes: usize, duration: Duration) -> Result<f64> {
        copy_bandwidth(&self.device, bytes, duration)
    }

    /// Runs `target`'s launches on the host, slowly. It pretends to have only `multiprocessors`.
    #[cfg(feature = "emulation")]
    pub fn emulated(mut target: Target, multiprocessors: usize, cache: &std::path::Path) -> Self {
        target.size.multiprocessors = multiprocessors;
        // Its blocks run one after the other.
        target.capabilities.cooperative_launch = false;
        Self::new(Arc::new(crate::driver::emulator::Emulator::new(target, cache)), Options { graphs: true })
    }

    fn new(driver: Arc<dyn Driver>, options: Options) -> Self {
        Self { device: Arc::new(Device::new(driver)), options, cuda: None }
    }
}

impl Backend for Gpu {
    fn device(&self) -> dacapo_graph::Device {
        self.device.driver.device()
    }

    fn free_memory(&self) -> Option<u64> {
        self.device.driver.free_memory()
    }

    fn shares_host_memory(&self) -> bool {
        self.device.driver.shares_host_memory()
    }

    fn preferred_micro_batch(&self, profile: Profile) -> Option<usize> {
        self.target().preferred_micro_batch(profile)
    }

    fn driver_bytes(&self) -> u64 {
        // Mostly a stack for every thread that the card can hold. An H100's context takes 527 MiB.
        (264 + 2 * self.target().size.multiprocessors as u64) << 20
    }

    fn committed_bytes(&self) -> u64 {
        self.driver_bytes() + RESERVED_BYTES + self.device.allocated_bytes()
    }

    fn memory_needs(&self, graph: &Graph, limits: &Limits) -> Result<MemoryNeeds> {
        self.needs(&Program::whole(Arc::new(graph.clone())), limits)
    }

    fn load(&self, graph: Arc<Graph>) -> Result<Arc<dyn Resident>> {
        self.upload(Program::whole(graph), None, None)
    }

    fn load_rank(&self, graph: Arc<Graph>, peers: Arc<Peers>) -> Result<Arc<dyn Resident>> {
        let rank = Rank::connect(&self.device, &graph, peers)?;
        self.upload(Program::whole(graph), None, Some(rank))
    }

    fn split_needs(&self, split: Split, limits: &Limits) -> Result<MemoryNeeds> {
        self.needs(&Program::split(split), limits)
    }

    fn load_split(&self, split: Split, host: Host, peers: Option<Arc<Peers>>) -> Result<Arc<dyn Resident>> {
        let rank = peers.map(|peers| Rank::connect(&self.device, &split.graph, peers)).transpose()?;
        self.upload(Program::split(split), Some(host), rank)
    }

    fn trains(&self) -> bool {
        self.target().shaders().is_none()
    }

    fn training_bytes(&self, graph: Arc<Graph>, tokens: usize) -> Result<u64> {
        self.check_trains()?;
        Ok(GpuTrainer::bytes(&self.device, graph, tokens)? as u64)
    }

    fn trainer(&self, graph: Arc<Graph>, tokens: usize) -> Result<Box<dyn Trainer>> {
        self.check_trains()?;
        Ok(Box::new(GpuTrainer::new(self.device.clone(), self.options, graph, tokens)?))
    }
}

impl OutProdBackend for Gpu {
    fn out_prod(&self, product: &OutProd) -> Result<Vec<f32>> {
        self.check_trains()?;
        StandaloneOutProd::new(&self.device, self.cuda.as_deref(), product)?.run()
    }

    fn time_out_prod(&self, product: &OutProd, duration: Duration) -> Result<Vec<Measurement>> {
        self.check_trains()?;
        StandaloneOutProd::new(&self.device, self.cuda.as_deref(), product)?.time(duration)
    }
}

impl Gpu {
    fn check_trains(&self) -> Result<()> {
        let refusal = "the Vulkan back end cannot train; use --device cuda, hip or cpu";
        if self.trains() { Ok(()) } else { Err(Error::Unsupported(refusal.into())) }
    }

    fn needs(&self, program: &Program, limits: &Limits) -> Result<MemoryNeeds> {
        let sizes = MemorySizes::new(program, self.device.target(), limits)?;
        Ok(MemoryNeeds {
            weights: program.fullest().weights.bytes() as u64,
            caches: sizes.caches as u64,
            scratch: sizes.scratch() as u64,
        })
    }

    fn upload(&self, program: Program, host: Option<Host>, rank: Option<Rank>) -> Result<Arc<dyn Resident>> {
        Ok(Arc::new(LoadedModel::new(self.device.clone(), self.options, program, host, rank)?))
    }
}
