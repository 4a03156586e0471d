//! Finds and opens back ends. No other file of this crate names one.

use std::sync::Arc;

use dacapo_gpu::{Gpu, Options};
use dacapo_graph::{Backend, OutProdBackend, Reference};

use crate::error::{Error, Result};

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first of CUDA, Vulkan, HIP and the CPU that can be used. It passes over Vulkan for fine-tuning, if its only
    /// device is software, and if a variable such as `CUDA_VISIBLE_DEVICES` restricts the GPUs.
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
    /// A GPU of any make, through its Vulkan driver. This is experimental: only NVIDIA's have run it.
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
        self.probe_numbered(0)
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
        Ok(open_numbered(self, number, Use::default())?.info)
    }

    /// The back end itself, for `dacapo ops`. This is not part of the public API.
    #[doc(hidden)]
    pub fn internal_backend(
        self,
        trains: bool,
    ) -> Result<(Arc<dyn OutProdBackend>, DeviceInfo, Vec<String>)> {
        let Opened { backend, info, notes, .. } = open_numbered(self, 0, Use { trains, ..Use::default() })?;
        Ok((backend, info, notes))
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

/// How a device is to be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Use {
    /// The CPU's.
    pub threads: Option<usize>,
    /// A GPU replays its plans as command graphs.
    pub graphs: bool,
    pub trains: bool,
}

impl Default for Use {
    fn default() -> Self {
        Self { threads: None, graphs: true, trains: false }
    }
}

pub(crate) fn open_cpu(usage: Use) -> Result<Opened> {
    open_numbered(Device::Cpu, 0, usage)
}

pub(crate) fn open_numbered(device: Device, number: usize, usage: Use) -> Result<Opened> {
    let Use { threads, graphs, .. } = usage;
    if number > 0 && number >= device.count() {
        return Err(Error::Invalid(format!(
            "there is no device {device}{number}; `dacapo devices` lists them"
        )));
    }
    let (backend, threads): (Arc<dyn OutProdBackend>, _) = match device {
        Device::Auto => return open_best(usage),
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
fn open_best(usage: Use) -> Result<Opened> {
    let has_nvidia = || Gpu::has_cuda_driver() || Gpu::has_nvidia_card();
    let mut reasons = Vec::new();
    for device in [Device::Cuda, Device::Vulkan, Device::Hip] {
        let opened = match device {
            Device::Vulkan if !Gpu::has_vulkan_hardware() => continue,
            Device::Vulkan => check_vulkan_suits(usage).and_then(|()| open_numbered(device, 0, usage)),
            _ => open_numbered(device, 0, usage),
        };
        match opened {
            Ok(opened) => return Ok(with_notes(opened, &reasons)),
            Err(_) if device == Device::Cuda && !has_nvidia() => {}
            Err(_) if device == Device::Hip && !Gpu::has_hip_runtime() => {}
            Err(reason) => reasons.push(reason),
        }
    }
    Ok(with_notes(open_cpu(usage)?, &reasons))
}

fn check_vulkan_suits(usage: Use) -> Result<()> {
    // Vulkan numbers GPUs in its own way, so it might take one that these hide.
    let restrictions = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];
    let cause = match restrictions.into_iter().find(|name| std::env::var_os(name).is_some()) {
        _ if usage.trains => "the Vulkan back end cannot train".into(),
        Some(name) => format!("Vulkan cannot obey {name}; unset that, or pass --device vulkan"),
        None => return Ok(()),
    };
    Err(Error::Invalid(cause))
}

fn with_notes(opened: Opened, reasons: &[Error]) -> Opened {
    let (place, experimental) = match opened.info.device {
        Device::Vulkan => ("Vulkan", Some("Vulkan")),
        Device::Hip => ("the AMD GPU", Some("AMD")),
        _ => ("the CPU", None),
    };
    let caveat = experimental.map(|name| {
        format!(
            "the {name} back end is experimental; `dacapo ops test` checks it, and --device cpu avoids it"
        )
    });
    let notes = reasons.iter().map(|reason| format!("running on {place}: {reason}")).chain(caveat).collect();
    Opened { notes, ..opened }
}
