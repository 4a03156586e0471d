//! An AMD GPU, through the HIP runtime that is found at run time. It is device 0, which every thread starts with.
#![allow(unsafe_code)]

#[cfg(test)]
mod amd_tests;
mod disassembly;
mod rtc;
mod streams;
mod sys;

use std::ffi::{CStr, CString};
use std::fs::read_to_string;
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock, PoisonError};

use dacapo_graph::{Device, Error, Result};
pub use rtc::Hiprtc;
use sys::{Runtime, hipDeviceProp_tR0600, hipError_t, hipFunction_t, hipModule_t};

use super::compiler::Compiler;
use super::stream_queue::{StreamQueue, Streams, alone};
use super::{Driver, Function, Queue, RESERVED_BYTES};
use crate::Target;
use crate::codegen::kernel::Kernel;

const REMEDY: &str = "install ROCm 6.3 or later, or set DACAPO_HIP to the folder of libamdhip64 and libhiprtc; \
    --device cpu needs none of this";
const CAVEAT: &str = "experimental, not yet run on hardware";

pub struct Hip {
    runtime: &'static Runtime,
    description: String,
    target: Target,
    compiler: Compiler,
    /// Whether its memory is the host's, and so shrinks with all that the host takes.
    shares_memory: bool,
    /// The runtime may read a module's code as late as at its first launch.
    modules: Mutex<Vec<Vec<u8>>>,
}

impl Hip {
    pub fn is_installed() -> bool {
        runtime().is_ok()
    }

    pub fn open() -> Result<Self> {
        runtime()
            .and_then(Self::on)
            .map_err(|error| Error::Device(format!("{error} (the AMD back end is {CAVEAT})")))
    }

    fn on(runtime: &'static Runtime) -> Result<Self> {
        let unusable = |cause: &str| Error::Device(format!("{cause}, or use --device cpu"));
        let mut count = 0;
        // SAFETY: the pointer is to a live integer.
        let counted = unsafe { (runtime.hipGetDeviceCount)(&mut count) };
        if counted != sys::hipSuccess || count == 0 {
            return Err(unusable(&format!(
                "HIP {} finds no AMD GPU ({}); check rocminfo, your access to /dev/kfd and HIP_VISIBLE_DEVICES",
                version_of(runtime)?,
                name_of(runtime, counted)
            )));
        }
        // SAFETY: zeros are valid for the structure, which has the size that the function writes.
        let properties = unsafe {
            let mut properties: hipDeviceProp_tR0600 = std::mem::zeroed();
            check(runtime, (runtime.hipGetDevicePropertiesR0600)(&mut properties, 0))?;
            properties
        };
        let text = |bytes: &[u8]| {
            CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned()
        };
        let (name, with_features) = (text(&properties.name), text(&properties.gcnArchName));
        let architecture = with_features.split(':').next().unwrap_or_default();
        // On RDNA, HIP counts pairs of compute units.
        let units = 2 * properties.multiProcessorCount.max(1) as usize;
        let target = Target::amd(architecture, units).ok_or_else(|| {
            unusable(&format!(
                "{name} is {architecture}; choose a GPU of RDNA 3, 3.5 or 4 with HIP_VISIBLE_DEVICES"
            ))
        })?;
        let compiler = Compiler::open(target.clone())?;
        let description = format!("{name} ({architecture}, {}, {CAVEAT})", compiler.version());
        let (_, total) = memory_of(runtime)?;
        let shares_memory = properties.integrated != 0 && total > set_aside(&properties).unwrap_or(0);
        Ok(Self { runtime, description, target, compiler, shares_memory, modules: Mutex::default() })
    }
}

impl Driver for Hip {
    fn device(&self) -> Device {
        Device { name: "HIP0".into(), description: self.description.clone() }
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn free_memory(&self) -> Option<u64> {
        let (free, _) = memory_of(self.runtime).ok()?;
        // HIP counts all that it may map as free, whatever the host has done with it.
        let hosts = self.shares_memory.then(free_on_host).flatten();
        Some(free.min(hosts.unwrap_or(free)).saturating_sub(RESERVED_BYTES))
    }

    fn shares_host_memory(&self) -> bool {
        self.shares_memory
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let (_alone, mut start) = (alone(), null_mut());
        // SAFETY: the pointer is to a live pointer.
        check(self.runtime, unsafe { (self.runtime.hipMalloc)(&mut start, bytes) })?;
        Ok(start as u64)
    }

    fn free(&self, address: u64) {
        let _alone = alone();
        // SAFETY: an `Allocation` frees its address once, and the call waits for work that may use it.
        unsafe { (self.runtime.hipFree)(address as _) };
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<u64> {
        self.runtime.allocate_pinned(bytes)
    }

    fn free_pinned(&self, address: u64) {
        self.runtime.free_pinned(address);
    }

    fn load(&self, kernel: &Kernel) -> Result<Function> {
        let code = self.compiler.compile(kernel)?.code;
        let name = CString::new(kernel.name).expect("kernel names hold no zero byte");
        let (_alone, runtime, image) = (alone(), self.runtime, code.as_ptr());
        self.modules.lock().unwrap_or_else(PoisonError::into_inner).push(code);
        let (mut module, mut function) = (hipModule_t::default(), hipFunction_t::default());
        // SAFETY: the code is whole, as the cache checks, and is kept. The module is never unloaded, so
        // the function does not dangle.
        unsafe {
            check(runtime, (runtime.hipModuleLoadData)(&mut module, image.cast()))?;
            check(runtime, (runtime.hipModuleGetFunction)(&mut function, module, name.as_ptr()))?;
        }
        Ok(Function(function.0))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(StreamQueue::new(self.runtime)?))
    }
}

fn runtime() -> Result<&'static Runtime> {
    static FOUND: OnceLock<Option<Runtime>> = OnceLock::new();
    let found =
        FOUND.get_or_init(|| sys::files_of("amdhip64", [7, 6]).find_map(|file| Runtime::load(&file).ok()));
    found
        .as_ref()
        .ok_or_else(|| Error::Device(format!("no HIP runtime (libamdhip64) could be loaded; {REMEDY}")))
}

fn version_of(runtime: &Runtime) -> Result<String> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    check(runtime, unsafe { (runtime.hipRuntimeGetVersion)(&mut version) })?;
    Ok(format!("{}.{}.{}", version / 10_000_000, version / 100_000 % 100, version % 100_000))
}

/// The free bytes, and all.
fn memory_of(runtime: &Runtime) -> Result<(u64, u64)> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: both pointers are to live integers.
    check(runtime, unsafe { (runtime.hipMemGetInfo)(&mut free, &mut total) })?;
    Ok((free as u64, total as u64))
}

/// The bytes that the firmware keeps for an integrated GPU, which the host never sees.
fn set_aside(properties: &hipDeviceProp_tR0600) -> Option<u64> {
    let hipDeviceProp_tR0600 { pciDomainID: domain, pciBusID: bus, pciDeviceID: device, .. } = properties;
    let file = format!("/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.0/mem_info_vram_total");
    read_to_string(file).ok()?.trim().parse().ok()
}

fn free_on_host() -> Option<u64> {
    let info = read_to_string("/proc/meminfo").ok()?;
    let kibibytes = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    Some(kibibytes.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

fn name_of(runtime: &Runtime, result: hipError_t) -> String {
    // SAFETY: the name is a static string, also for unknown codes.
    unsafe { CStr::from_ptr((runtime.hipGetErrorName)(result)) }.to_string_lossy().into()
}

fn check(runtime: &Runtime, result: hipError_t) -> Result<()> {
    let remedy = match result {
        sys::hipSuccess => return Ok(()),
        sys::hipErrorOutOfMemory => {
            "free the GPU's memory, or use a smaller context (-c) or micro-batch (-ub)"
        }
        sys::hipErrorInvalidImage | sys::hipErrorNoBinaryForGpu => {
            "use the hipRTC that came with the runtime"
        }
        _ => "`dacapo ops test -b HIP0` checks the card, and --device cpu avoids it",
    };
    Err(Error::Device(format!("HIP failed with {}; {remedy}", name_of(runtime, result))))
}
