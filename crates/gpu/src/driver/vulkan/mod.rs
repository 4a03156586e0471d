//! A Vulkan device, through the loader that is found at run time.

mod adapter;
mod commands;
mod context;
mod memory;
mod pipelines;
mod streams;

use std::sync::{Arc, PoisonError, RwLock};

use adapter::{Adapter, unusable};
use context::Context;
use dacapo_graph::{Device, Result};
use memory::Memory;
use pipelines::Pipeline;
#[cfg(test)]
pub use pipelines::compile;
use streams::VulkanStreams;

use crate::codegen::glsl;
use crate::driver::interface::{Driver, Function, Queue, RESERVED_BYTES};
use crate::driver::stream_queue::StreamQueue;
use crate::plan::launch::Kernel;
use crate::select::{Arithmetic, Target};

pub struct Vulkan {
    number: usize,
    target: Target,
    shared: Arc<Shared>,
}

/// What the device's queues share with it.
struct Shared {
    /// Those of each [`Function`].
    pipelines: RwLock<Vec<Arc<[Pipeline]>>>,
    memory: Memory,
}

impl Shared {
    fn pipelines(&self, function: Function) -> Arc<[Pipeline]> {
        self.pipelines.read().unwrap_or_else(PoisonError::into_inner)[function.0].clone()
    }
}

impl Vulkan {
    pub fn count() -> usize {
        Adapter::all().map_or(0, |all| all.len())
    }

    pub fn has_hardware() -> bool {
        Adapter::all().is_ok_and(|all| all.iter().any(|adapter| !adapter.is_software()))
    }

    pub fn open(number: usize, arithmetic: Arithmetic) -> Result<Self> {
        let adapter = Adapter::all()?.into_iter().nth(number);
        let adapter =
            adapter.ok_or_else(|| unusable("Vulkan finds no such GPU; install your graphics driver"))?;
        let profile = adapter.profile(arithmetic)?;
        let target = Target::vulkan(profile.shaders, profile.size);
        let memory = Memory::new(Arc::new(Context::new(adapter, profile)?));
        Ok(Self { number, target, shared: Arc::new(Shared { pipelines: RwLock::default(), memory }) })
    }

    fn context(&self) -> &Arc<Context> {
        &self.shared.memory.context
    }
}

impl Driver for Vulkan {
    fn device(&self) -> Device {
        let Context { adapter, profile, .. } = &**self.context();
        let matrices = if profile.shaders.matrix.is_some() { "with" } else { "without" };
        let description = format!("{} ({}, {matrices} cooperative matrices)", adapter.name(), profile.driver);
        Device { name: format!("Vulkan{}", self.number), description }
    }

    fn ordinal(&self) -> usize {
        self.number
    }

    fn version(&self) -> String {
        self.context().profile.driver.clone()
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn free_memory(&self) -> Option<u64> {
        Some(self.shared.memory.free_bytes().saturating_sub(RESERVED_BYTES))
    }

    fn shares_host_memory(&self) -> bool {
        !self.context().adapter.is_discrete()
    }

    fn nanoseconds_per_tick(&self) -> f64 {
        self.context().adapter.properties.limits.timestamp_period.into()
    }

    fn allocate(&self, bytes: usize, cuts: &[usize]) -> Result<u64> {
        self.shared.memory.allocate(bytes, cuts)
    }

    fn free(&self, address: u64) {
        self.shared.memory.free(address);
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<u64> {
        self.shared.memory.allocate_pinned(bytes)
    }

    fn free_pinned(&self, address: u64) {
        self.shared.memory.free(address);
    }

    fn load(&self, kernel: &Kernel) -> Result<Function> {
        let shaders = glsl::shaders(kernel, self.context().profile.shaders).into_iter();
        let own = shaders
            .map(|shader| Pipeline::new(self.context(), kernel.name(), shader))
            .collect::<Result<_>>()?;
        let mut all = self.shared.pipelines.write().unwrap_or_else(PoisonError::into_inner);
        all.push(own);
        Ok(Function(all.len() - 1))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(StreamQueue::new(VulkanStreams::new(self.shared.clone())?)?))
    }
}
