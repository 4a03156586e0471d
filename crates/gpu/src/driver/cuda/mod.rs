//! A CUDA device, through the driver library that is found at run time.
#![allow(unsafe_code)]

mod cublas;
pub mod nvrtc;
mod streams;

use std::ffi::{CStr, CString};
use std::ptr::null_mut;
use std::sync::{Arc, MutexGuard};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUfunction_attribute as Setting, CUresult};
use dacapo_graph::{Device, Error, Result};

use self::streams::CudaStreams;
use super::compiler::Compiler;
use super::stream_queue::{StreamQueue, Streams, alone};
use super::{Driver, Function, Queue, RESERVED_BYTES};
use crate::Target;
use crate::codegen::kernel::Kernel;

pub struct Cuda {
    context: Arc<CudaContext>,
    description: String,
    target: Target,
    compiler: Compiler,
}

impl Cuda {
    pub fn is_installed() -> bool {
        // SAFETY: this only opens the driver library, whose initialisers have no preconditions.
        unsafe { sys::is_culib_present() }
    }

    /// Such as 12040 for CUDA 12.4.
    pub fn driver_version() -> Option<i32> {
        let mut version = 0;
        // SAFETY: the library is present, and the pointer is to a live integer.
        (Self::is_installed() && check(unsafe { sys::cuDriverGetVersion(&mut version) }).is_ok())
            .then_some(version)
    }

    pub fn open(portable: bool) -> Result<Self> {
        let unusable = |cause: &str| Error::Device(format!("{cause}, or use --device cpu"));
        let version = Self::driver_version()
            .ok_or_else(|| unusable("no NVIDIA driver (libcuda) was found; install one"))?;
        if version < 12_040 {
            return Err(unusable("the NVIDIA driver is older than CUDA 12.4; update it"));
        }
        let context = CudaContext::new(0).map_err(|error| {
            unusable(&format!(
                "no CUDA device could be opened ({:?}); check nvidia-smi and CUDA_VISIBLE_DEVICES",
                error.0
            ))
        })?;
        let attribute =
            |which| context.attribute(which).map(|value| value as usize).map_err(|error| failure(error.0));
        let name = context.name().map_err(|error| failure(error.0))?;
        let capability = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if capability < 80 {
            return Err(unusable(&format!("{name} is sm_{capability}; take a card from Ampere (sm_80) on")));
        }
        let target = Target::new(
            capability,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        );
        let target = if portable { target.portable() } else { target };
        let compiler = Compiler::open(target.clone())?;
        let kernels = if portable { ", portable kernels" } else { "" };
        let description = format!("{name} ({}, {}{kernels})", target.architecture, compiler.version());
        Ok(Self { context, description, target, compiler })
    }

    fn streams(&self) -> CudaStreams {
        CudaStreams::new(self.context.clone(), self.target.hopper)
    }
}

impl Driver for Cuda {
    fn device(&self) -> Device {
        Device { name: "CUDA0".into(), description: self.description.clone() }
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn free_memory(&self) -> Option<u64> {
        let (mut free, mut total) = (0, 0);
        enter(&self.context).ok()?;
        // SAFETY: the context is current, and both pointers are to live integers.
        check(unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) }).ok()?;
        Some((free as u64).saturating_sub(RESERVED_BYTES))
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let _alone = enter_alone(&self.context)?;
        let mut address = 0;
        // SAFETY: the context is current, and the pointer is to a live integer.
        check(unsafe { sys::cuMemAlloc_v2(&mut address, bytes) })?;
        Ok(address)
    }

    fn free(&self, address: u64) {
        if let Ok(_alone) = enter_alone(&self.context) {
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
        let name = CString::new(kernel.name).expect("kernel names hold no zero byte");
        let _alone = enter_alone(&self.context)?;
        let (mut module, mut function) = (null_mut(), null_mut());
        // SAFETY: the context is current and the cubin is whole, as the cache checks. The module
        // stays loaded for as long as the context, so the function does not dangle.
        unsafe {
            check(sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
            check(sys::cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
            check(sys::cuFuncSetAttribute(
                function,
                Setting::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                kernel.shared_bytes as i32,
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

/// Makes the context current on this thread.
pub(super) fn enter(context: &CudaContext) -> Result<()> {
    context.bind_to_thread().map_err(|error| failure(error.0))
}

pub(super) fn enter_alone(context: &CudaContext) -> Result<MutexGuard<'static, ()>> {
    enter(context).map(|()| alone())
}

pub(super) fn check(result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(result)) }
}

fn failure(result: CUresult) -> Error {
    let mut text = c"unknown error".as_ptr();
    // SAFETY: on success the driver points `text` at a static string, and on failure at null.
    let text = unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let remedy = match result {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
            "free the GPU's memory, or use a smaller context (-c) or micro-batch (-ub)"
        }
        CUresult::CUDA_ERROR_INVALID_IMAGE | CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU => {
            "use an NVRTC that is no newer than the driver"
        }
        _ => "`dacapo ops test` checks the card, and --device cpu avoids it",
    };
    Error::Device(format!("CUDA failed: {} ({result:?}); {remedy}", text.to_string_lossy()))
}
