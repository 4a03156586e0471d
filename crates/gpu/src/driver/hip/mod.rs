//! An AMD GPU, through the HIP runtime that is found at run time. It is device 0, which every thread starts with.
#![allow(unsafe_code)]

#[cfg(test)]
mod amd_tests;
mod disassembly;
mod library;
mod rtc;
mod streams;
mod sys;

use std::ffi::{CStr, CString};
use std::fs::read_to_string;
use std::ptr::null_mut;
use std::sync::{Mutex, PoisonError};

use dacapo_graph::{Device, Error, Result};
use library::{check, name_of, runtime, version_of};
pub use rtc::Hiprtc;
use sys::{Runtime, hipDeviceProp_tR0600, hipFunction_t, hipModule_t};

use crate::driver::host_memory::free_on_host;
use crate::driver::interface::{Driver, Function, Queue, RESERVED_BYTES};
use crate::driver::jit::Compiler;
use crate::driver::stream_queue::{StreamQueue, Streams, capture_lock};
use crate::plan::launch::Kernel;
use crate::select::{Hardware, Size, Target};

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
        let multiprocessors = 2 * properties.multiProcessorCount.max(1) as usize;
        // The generation knows how much of the LDS a workgroup may have.
        let hardware = Hardware { architecture, size: Size { multiprocessors, ..Size::default() } };
        let target = Target::detect(hardware).ok_or_else(|| {
            unusable(&format!(
                "{name} is {architecture}; choose a GPU of RDNA 3, 3.5 or 4 with HIP_VISIBLE_DEVICES"
            ))
        })?;
        let compiler = Compiler::new(target.clone(), Hiprtc::open()?);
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

    fn version(&self) -> String {
        format!("HIP {}", version_of(self.runtime).unwrap_or_default())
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

    fn allocate(&self, bytes: usize, _: &[usize]) -> Result<u64> {
        let (_locked, mut start) = (capture_lock(0), null_mut());
        // SAFETY: the pointer is to a live pointer.
        check(self.runtime, unsafe { (self.runtime.hipMalloc)(&mut start, bytes) })?;
        Ok(start as u64)
    }

    fn free(&self, address: u64) {
        let _locked = capture_lock(0);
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
        let name = CString::new(kernel.name()).expect("kernel names hold no zero byte");
        let (_locked, runtime, image) = (capture_lock(0), self.runtime, code.as_ptr());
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
