//! Finds the HIP runtime, and turns its status codes into errors with a remedy.

use std::ffi::CStr;
use std::sync::OnceLock;

use dacapo_graph::{Error, Result};

use super::sys::{self, Runtime, hipError_t};

pub const REMEDY: &str = "install ROCm 6.3 or later, or set DACAPO_HIP to the folder of libamdhip64 and libhiprtc; \
    --device cpu needs none of this";

pub fn runtime() -> Result<&'static Runtime> {
    static FOUND: OnceLock<Option<Runtime>> = OnceLock::new();
    let found =
        FOUND.get_or_init(|| sys::files_of("amdhip64", [7, 6]).find_map(|file| Runtime::load(&file).ok()));
    found
        .as_ref()
        .ok_or_else(|| Error::Device(format!("no HIP runtime (libamdhip64) could be loaded; {REMEDY}")))
}

pub fn version_of(runtime: &Runtime) -> Result<String> {
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    check(runtime, unsafe { (runtime.hipRuntimeGetVersion)(&mut version) })?;
    Ok(format!("{}.{}.{}", version / 10_000_000, version / 100_000 % 100, version % 100_000))
}

pub fn name_of(runtime: &Runtime, result: hipError_t) -> String {
    // SAFETY: the name is a static string, also for unknown codes.
    unsafe { CStr::from_ptr((runtime.hipGetErrorName)(result)) }.to_string_lossy().into()
}

pub fn check(runtime: &Runtime, result: hipError_t) -> Result<()> {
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
