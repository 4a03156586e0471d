//! A CUDA device, through the driver library that is found at run time.
#![allow(unsafe_code)]

mod card;
mod context;
mod cublas;
mod nccl;
mod nvrtc;
mod search;
mod streams;

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;

use card::Card;
use context::{check, enter, enter_locked};
pub use cublas::{Cublas, Sgemm};
use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUfunction_attribute as Setting};
use dacapo_graph::{Device, Peers, Result};
pub use nccl::Nccl;
pub use nvrtc::Nvrtc;
use streams::{CudaStreams, SharedMemory};

use crate::driver::collective::Communicator;
use crate::driver::host_memory::free_on_host;
use crate::driver::interface::{Driver, Function, Queue, RESERVED_BYTES};
use crate::driver::jit::Compiler;
use crate::driver::stream_queue::{StreamQueue, Streams};
use crate::generation::PORTABLE;
use crate::plan::launch::{Kernel, Launch};
use crate::select::Target;

pub struct Cuda {
    context: Arc<CudaContext>,
    card: Card,
    description: String,
    target: Target,
    compiler: Compiler,
    shared_memory: SharedMemory,
}

impl Cuda {
    pub fn is_installed() -> bool {
        context::is_installed()
    }

    pub fn has_card() -> bool {
        card::is_on_the_bus("/sys/bus/pci/devices".as_ref())
    }

    pub fn count() -> usize {
        Card::count()
    }

    /// With a `generation`, such as `sm_89`, it runs that one's kernels.
    pub fn open(ordinal: usize, generation: Option<&str>) -> Result<Self> {
        let card = Card::numbered(ordinal)?;
        let own = card.target()?;
        let own_bytes = own.size.shared_bytes;
        let target = generation.into_iter().try_fold(own, Target::running_as)?;
        let shared_memory = SharedMemory { own_bytes, pretended_bytes: target.size.shared_bytes };
        let compiler = Compiler::new(target.clone(), Nvrtc::open(&target.architecture)?);
        let kernels = match generation {
            None => String::new(),
            // Stored profiles name the device by these words.
            Some(PORTABLE) => ", portable kernels".into(),
            Some(name) => format!(", kernels of {name}"),
        };
        let description = format!("{} ({}, {}{kernels})", card.name, target.architecture, compiler.version());
        let context = CudaContext::new(ordinal).map_err(card::cannot_open)?;
        let cuda = Self { context, card, description, target, compiler, shared_memory };
        // The smallest kernel shows, before any model is loaded, that the driver takes what this NVRTC makes.
        cuda.load(&Launch::timestamp().kernel)?;
        Ok(cuda)
    }

    /// `None` if the library is not installed.
    pub fn cublas(&self) -> Result<Option<Cublas>> {
        Cublas::open(&self.context)
    }

    fn streams(&self) -> CudaStreams {
        CudaStreams::new(self.context.clone(), self.target.capabilities.pdl, self.shared_memory)
    }
}

impl Driver for Cuda {
    fn device(&self) -> Device {
        Device { name: format!("CUDA{}", self.ordinal()), description: self.description.clone() }
    }

    fn ordinal(&self) -> usize {
        self.context.ordinal()
    }

    fn communicator(&self, peers: &Arc<Peers>) -> Result<Arc<dyn Communicator>> {
        Ok(nccl::NcclRank::connect(&self.context, peers)?)
    }

    fn version(&self) -> String {
        // Only Linux tells the number by which NVIDIA's drivers are known.
        let module = std::fs::read_to_string("/sys/module/nvidia/version");
        module.map_or(self.card.driver.to_string(), |release| {
            format!("{}, {}", release.trim(), self.card.driver)
        })
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn free_memory(&self) -> Option<u64> {
        let (mut free, mut total) = (0, 0);
        enter(&self.context).ok()?;
        // SAFETY: the context is current, and both pointers are to live integers.
        check(unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) }).ok()?;
        // On unified memory the driver counts the page cache as taken, though the system gives it up on demand.
        // NVIDIA's guide to the DGX Spark says to ask the system.
        let hosts = self.card.is_integrated.then(free_on_host).flatten().unwrap_or(0);
        Some((free as u64).max(hosts.min(total as u64)).saturating_sub(RESERVED_BYTES))
    }

    fn shares_host_memory(&self) -> bool {
        self.card.is_integrated
    }

    fn allocate(&self, bytes: usize, _: &[usize]) -> Result<u64> {
        let _locked = enter_locked(&self.context)?;
        let mut address = 0;
        // SAFETY: the context is current, and the pointer is to a live integer.
        check(unsafe { sys::cuMemAlloc_v2(&mut address, bytes) })?;
        Ok(address)
    }

    fn free(&self, address: u64) {
        if let Ok(_locked) = enter_locked(&self.context) {
            // SAFETY: an `Allocation` frees its address once, and the call waits for work that may use it.
            unsafe { sys::cuMemFree_v2(address) };
        }
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<u64> {
        self.streams().allocate_pinned(bytes)
    }

    fn free_pinned(&self, address: u64) {
        self.streams().free_pinned(address);
    }

    fn load(&self, kernel: &Kernel) -> Result<Function> {
        let cubin = self.compiler.compile(kernel)?.code;
        let name = CString::new(kernel.name()).expect("kernel names hold no zero byte");
        let _locked = enter_locked(&self.context)?;
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the context is current and the cubin is whole, as the cache checks. The module
        // stays loaded for as long as the context, so the function does not dangle.
        unsafe {
            check(sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
            check(sys::cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
            check(sys::cuFuncSetAttribute(
                function,
                Setting::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                self.shared_memory.own_bytes as i32,
            ))?;
            // Kernels can only share a multiprocessor if they agree on how it splits its memory.
            check(sys::cuFuncSetAttribute(
                function,
                Setting::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                100,
            ))?;
        }
        Ok(Function(function as usize))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(StreamQueue::new(self.streams())?))
    }
}
