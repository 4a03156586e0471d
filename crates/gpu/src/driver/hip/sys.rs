//! The part of HIP's C interface that is used, as it stands since ROCm 6.0. A test holds it against the headers.
//! cubecl-hip-sys would fix the release when dacapo is built, and has no disassembler.
#![allow(non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};

use libloading::Library;

/// A type as C spells it.
#[cfg(test)]
pub trait Spelled {
    fn in_c() -> String;
}

macro_rules! types {
    ($($name:ident($inner:ty);)*) => {
        $(
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            #[repr(transparent)]
            pub struct $name(pub $inner);

            #[cfg(test)]
            impl Spelled for $name {
                fn in_c() -> String {
                    stringify!($name).into()
                }
            }
        )*
        #[cfg(test)]
        pub const SIZES: &[(&str, usize)] = &[$((stringify!($name), size_of::<$name>())),*];
    };
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        // SAFETY: each of these types is an integer of 32 bits.
        $(pub const $name: $type = unsafe { std::mem::transmute::<c_int, $type>($value) };)*
        #[cfg(test)]
        pub const VALUES: &[(&str, c_int)] = &[$((stringify!($name), $value)),*];
    };
}

macro_rules! library {
    ($library:ident { $($name:ident($($parameter:ty),*) -> $result:ty;)* }) => {
        pub struct $library {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl $library {
            /// The library is never closed, so that no function dangles.
            pub fn load(file: &Path) -> Result<Self, libloading::Error> {
                // SAFETY: the library's initialisers have no preconditions, and its functions have these types.
                unsafe {
                    let library = std::mem::ManuallyDrop::new(Library::new(file)?);
                    Ok(Self { $($name: *library.get(stringify!($name))?,)* })
                }
            }

            /// Each function's name, and the type of its address in C.
            #[cfg(test)]
            pub fn signatures() -> Vec<(&'static str, String)> {
                vec![$((stringify!($name), format!("{} (*)({})", <$result>::in_c(), [$(<$parameter>::in_c()),*].join(", ")))),*]
            }
        }
    };
}

types! {
    hipError_t(c_int);
    hipMemcpyKind(c_int);
    hipStreamCaptureMode(c_int);
    hiprtcResult(c_int);
    hipStream_t(usize);
    hipEvent_t(usize);
    hipModule_t(usize);
    hipFunction_t(usize);
    hipGraph_t(usize);
    hipGraphExec_t(usize);
    hiprtcProgram(usize);
    amd_comgr_status_t(c_int);
    amd_comgr_disassembly_info_t(u64);
}

constants! {
    hipSuccess: hipError_t = 0;
    hipErrorOutOfMemory: hipError_t = 2;
    hipErrorInvalidImage: hipError_t = 200;
    hipErrorNoBinaryForGpu: hipError_t = 209;
    hipMemcpyHostToDevice: hipMemcpyKind = 1;
    hipMemcpyDeviceToHost: hipMemcpyKind = 2;
    hipMemcpyDefault: hipMemcpyKind = 4;
    hipStreamCaptureModeRelaxed: hipStreamCaptureMode = 2;
    HIPRTC_SUCCESS: hiprtcResult = 0;
    AMD_COMGR_STATUS_SUCCESS: amd_comgr_status_t = 0;
}
pub const hipStreamNonBlocking: c_uint = 1;
pub const hipEventDisableTiming: c_uint = 2;

/// The members that are read, between the bytes of all others.
#[repr(C, align(8))]
pub struct hipDeviceProp_tR0600 {
    pub name: [u8; 256],
    _to_multi_processor_count: [u8; 132],
    pub multiProcessorCount: c_int,
    _to_integrated: [u8; 4],
    pub integrated: c_int,
    _to_pci_bus_id: [u8; 184],
    pub pciBusID: c_int,
    pub pciDeviceID: c_int,
    pub pciDomainID: c_int,
    _to_gcn_arch_name: [u8; 564],
    pub gcnArchName: [u8; 256],
    _to_end: [u8; 56],
}

library! {
    Runtime {
        hipGetErrorName(hipError_t) -> *const c_char;
        hipRuntimeGetVersion(*mut c_int) -> hipError_t;
        hipGetDeviceCount(*mut c_int) -> hipError_t;
        hipGetDevicePropertiesR0600(*mut hipDeviceProp_tR0600, c_int) -> hipError_t;
        hipMemGetInfo(*mut usize, *mut usize) -> hipError_t;
        hipMalloc(*mut *mut c_void, usize) -> hipError_t;
        hipFree(*mut c_void) -> hipError_t;
        hipHostMalloc(*mut *mut c_void, usize, c_uint) -> hipError_t;
        hipHostFree(*mut c_void) -> hipError_t;
        hipMemcpyAsync(*mut c_void, *const c_void, usize, hipMemcpyKind, hipStream_t) -> hipError_t;
        hipModuleLoadData(*mut hipModule_t, *const c_void) -> hipError_t;
        hipModuleGetFunction(*mut hipFunction_t, hipModule_t, *const c_char) -> hipError_t;
        hipModuleLaunchKernel(
            hipFunction_t, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, hipStream_t,
            *mut *mut c_void, *mut *mut c_void
        ) -> hipError_t;
        hipStreamCreateWithFlags(*mut hipStream_t, c_uint) -> hipError_t;
        hipStreamWaitEvent(hipStream_t, hipEvent_t, c_uint) -> hipError_t;
        hipStreamSynchronize(hipStream_t) -> hipError_t;
        hipStreamDestroy(hipStream_t) -> hipError_t;
        hipEventCreateWithFlags(*mut hipEvent_t, c_uint) -> hipError_t;
        hipEventRecord(hipEvent_t, hipStream_t) -> hipError_t;
        hipEventSynchronize(hipEvent_t) -> hipError_t;
        hipEventDestroy(hipEvent_t) -> hipError_t;
        hipStreamBeginCapture(hipStream_t, hipStreamCaptureMode) -> hipError_t;
        hipStreamEndCapture(hipStream_t, *mut hipGraph_t) -> hipError_t;
        hipGraphInstantiateWithFlags(*mut hipGraphExec_t, hipGraph_t, u64) -> hipError_t;
        hipGraphDestroy(hipGraph_t) -> hipError_t;
        hipGraphLaunch(hipGraphExec_t, hipStream_t) -> hipError_t;
        hipGraphExecDestroy(hipGraphExec_t) -> hipError_t;
    }
}

library! {
    Rtc {
        hiprtcGetErrorString(hiprtcResult) -> *const c_char;
        hiprtcCreateProgram(
            *mut hiprtcProgram, *const c_char, *const c_char, c_int, *mut *const c_char, *mut *const c_char
        ) -> hiprtcResult;
        hiprtcCompileProgram(hiprtcProgram, c_int, *mut *const c_char) -> hiprtcResult;
        hiprtcGetProgramLogSize(hiprtcProgram, *mut usize) -> hiprtcResult;
        hiprtcGetProgramLog(hiprtcProgram, *mut c_char) -> hiprtcResult;
        hiprtcGetCodeSize(hiprtcProgram, *mut usize) -> hiprtcResult;
        hiprtcGetCode(hiprtcProgram, *mut c_char) -> hiprtcResult;
        hiprtcDestroyProgram(*mut hiprtcProgram) -> hiprtcResult;
    }
}

pub type Read = unsafe extern "C" fn(u64, *mut c_char, u64, *mut c_void) -> u64;
pub type Print = unsafe extern "C" fn(*const c_char, *mut c_void);
pub type Annotate = unsafe extern "C" fn(u64, *mut c_void);

library! {
    Comgr {
        amd_comgr_create_disassembly_info(
            *const c_char, Read, Print, Annotate, *mut amd_comgr_disassembly_info_t
        ) -> amd_comgr_status_t;
        amd_comgr_disassemble_instruction(
            amd_comgr_disassembly_info_t, u64, *mut c_void, *mut u64
        ) -> amd_comgr_status_t;
        amd_comgr_destroy_disassembly_info(amd_comgr_disassembly_info_t) -> amd_comgr_status_t;
    }
}

/// Where one of ROCm's libraries may be, best first. A bare name is left to the system's loader.
pub fn files_of(library: &str, majors: [u8; 2]) -> impl Iterator<Item = PathBuf> {
    let folders = match std::env::var_os("DACAPO_HIP") {
        Some(folder) => vec![PathBuf::from(folder)],
        None => {
            let prefixes = ["ROCM_PATH", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os);
            let prefixes = prefixes.map(PathBuf::from).chain(["/opt/rocm".into()]);
            [PathBuf::new()].into_iter().chain(prefixes.map(|prefix| prefix.join("lib"))).collect()
        }
    };
    folders
        .into_iter()
        .flat_map(move |folder| majors.map(|major| folder.join(format!("lib{library}.so.{major}"))))
}
