//! Finds and opens back ends. No other file of this crate names one.

use std::sync::Arc;

use dacapo_gpu::{Gpu, Options};
use dacapo_graph::{Backend, OutProdBackend, Reference};

use crate::error::{Error, Result};

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// An NVIDIA GPU if one can be used, or else an AMD GPU, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU, with vector kernels on several threads.
    Cpu,
    /// The first NVIDIA GPU.
    Cuda,
    /// The first AMD GPU. This is experimental, and has not yet run on hardware.
    Hip,
    /// The plain definition of every operation, on the CPU. It is slow, and meant for checks.
    Reference,
    /// A GPU of any make, through its Vulkan driver. This is experimental, and [`Device::Auto`] never chooses it.
    Vulkan,
}

/// A device that is ready for use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Which one it is; never [`Device::Auto`].
    pub device: Device,
    /// Such as `CPU`, `CUDA0` or `HIP0`.
    pub name: String,
    /// The hardware, for people.
    pub description: String,
    /// The CPU threads that run a step.
    pub threads: usize,
    /// The bytes that were free when it was opened, if that is known.
    pub free_memory: Option<u64>,
}

const NAMES: [(Device, &str); 6] = [
    (Device::Auto, "auto"),
    (Device::Cuda, "cuda"),
    (Device::Hip, "hip"),
    (Device::Vulkan, "vulkan"),
    (Device::Cpu, "cpu"),
    (Device::Reference, "reference"),
];

impl Device {
    /// Every device that can be asked for by name, whether or not this machine has it.
    pub fn all() -> impl Iterator<Item = Self> {
        NAMES.into_iter().map(|(device, _)| device).filter(|&device| device != Self::Auto)
    }

    /// Opens the device to describe it, or says why it cannot be used.
    pub fn probe(self) -> Result<DeviceInfo> {
        Ok(open(self, None, true)?.info)
    }

    /// How many of this kind can be [named by number](crate::ModelOptions::devices). Only NVIDIA's and Vulkan's can be several.
    pub fn count(self) -> usize {
        match self {
            Self::Cuda => Gpu::cuda_count().max(1),
            Self::Vulkan => Gpu::vulkan_count().max(1),
            _ => 1,
        }
    }

    /// Like [`probe`](Self::probe), for one of those.
    pub fn probe_numbered(self, number: usize) -> Result<DeviceInfo> {
        Ok(open_numbered(self, number, None, true)?.info)
    }

    /// The back end itself, for `dacapo ops`. This is not part of the public API.
    #[doc(hidden)]
    pub fn internal_backend(self) -> Result<(Arc<dyn OutProdBackend>, DeviceInfo, Vec<String>)> {
        open(self, None, true).map(|Opened { backend, info, notes, .. }| (backend, info, notes))
    }

    /// Whether it is a GPU, of any make.
    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Cuda | Self::Hip | Self::Vulkan)
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(NAMES.iter().find(|(device, _)| device == self).map_or("", |(_, name)| name))
    }
}

impl std::str::FromStr for Device {
    type Err = Error;

    /// Reads `auto`, `cuda`, `hip`, `vulkan`, `cpu` or `reference`, in either case, `HIP0`, and llama.cpp's `CUDA0`,
    /// `ROCm0`, `Vulkan0` and `none`.
    fn from_str(text: &str) -> Result<Self> {
        let aliases = [
            (Self::Cuda, "cuda0"),
            (Self::Hip, "hip0"),
            (Self::Hip, "rocm0"),
            (Self::Vulkan, "vulkan0"),
            (Self::Cpu, "none"),
        ];
        let mut names = NAMES.into_iter().chain(aliases);
        names.find(|(_, name)| name.eq_ignore_ascii_case(text)).map(|(device, _)| device).ok_or_else(|| {
            let names = NAMES.map(|(_, name)| name).join(", ");
            Error::Invalid(format!("the device {text:?} is not supported; choose one of {names}"))
        })
    }
}

/// The free bytes of the CPU's memory, if that is known.
pub(crate) fn host_memory() -> Option<u64> {
    dacapo_cpu::Cpu::new(Some(1)).ok()?.free_memory()
}

pub(crate) struct Opened {
    pub backend: Arc<dyn OutProdBackend>,
    /// Among the devices of its kind.
    pub number: usize,
    pub info: DeviceInfo,
    /// Why a GPU that the machine has is not used, and that the one in use is experimental.
    pub notes: Vec<String>,
}

/// `threads` are the CPU's, and `graphs` lets a GPU replay its plans as command graphs.
pub(crate) fn open(device: Device, threads: Option<usize>, graphs: bool) -> Result<Opened> {
    open_numbered(device, 0, threads, graphs)
}

pub(crate) fn open_numbered(
    device: Device,
    number: usize,
    threads: Option<usize>,
    graphs: bool,
) -> Result<Opened> {
    if number > 0 && number >= device.count() {
        return Err(Error::Invalid(format!(
            "there is no device {device}{number}; `dacapo devices` lists them"
        )));
    }
    let (backend, threads): (Arc<dyn OutProdBackend>, _) = match device {
        Device::Auto => return open_best(threads, graphs),
        Device::Cuda => {
            (Arc::new(Gpu::cuda_numbered(number, Options { graphs }).map_err(Error::backend)?), 1)
        }
        Device::Hip => (Arc::new(Gpu::hip(Options { graphs }).map_err(Error::backend)?), 1),
        Device::Vulkan => (Arc::new(Gpu::vulkan(number, Options { graphs }).map_err(Error::backend)?), 1),
        Device::Cpu => {
            let cpu = dacapo_cpu::Cpu::new(threads).map_err(Error::backend)?;
            (Arc::new(cpu.clone()), cpu.threads())
        }
        Device::Reference => (Arc::new(Reference), 1),
    };
    let dacapo_graph::Device { name, description } = backend.device();
    let free_memory = backend.free_memory();
    let info = DeviceInfo { device, name, description, threads, free_memory };
    Ok(Opened { backend, number, info, notes: Vec::new() })
}

/// A GPU that the machine has is never passed over without the reason.
fn open_best(threads: Option<usize>, graphs: bool) -> Result<Opened> {
    let with = |device| open(device, threads, graphs);
    with(Device::Cuda).or_else(|no_cuda| {
        let no_cuda = (Gpu::has_cuda_driver() || Gpu::has_nvidia_card()).then_some(no_cuda);
        match with(Device::Hip) {
            Ok(opened) => {
                let caveat =
                    "the AMD back end is experimental; `dacapo ops test` checks it, and --device cpu avoids it";
                let notes = no_cuda.map(|reason| format!("running on the AMD GPU: {reason}"));
                Ok(Opened { notes: notes.into_iter().chain([caveat.into()]).collect(), ..opened })
            }
            Err(no_hip) => {
                let reasons = no_cuda.into_iter().chain(Gpu::has_hip_runtime().then_some(no_hip));
                let notes = reasons.map(|reason| format!("running on the CPU: {reason}")).collect();
                Ok(Opened { notes, ..with(Device::Cpu)? })
            }
        }
    })
}
