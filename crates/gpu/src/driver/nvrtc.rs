//! Finds NVRTC and compiles kernels with it.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};
use dacapo_graph::{Error, Result};

use super::compiler::{Compiled, Toolchain, Usage};

const REMEDY: &str = "install the CUDA toolkit, or `pip install nvidia-cuda-nvrtc` in an active virtual environment, \
    or set DACAPO_NVRTC to the folder of libnvrtc; --device cpu needs none of this";

pub struct Nvrtc {
    major: i32,
    minor: i32,
}

impl Nvrtc {
    pub fn open() -> Result<Self> {
        static FOUND: OnceLock<bool> = OnceLock::new();
        if !FOUND.get_or_init(find_library) {
            return Err(Error::Device(format!(
                "NVRTC, which compiles the GPU kernels, was not found; {REMEDY}"
            )));
        }
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the library is present, and both pointers are to live integers.
        check(unsafe { sys::nvrtcVersion(&mut major, &mut minor) })?;
        if (major, minor) < (12, 4) {
            return Err(Error::Device(format!("NVRTC {major}.{minor} is older than 12.4; {REMEDY}")));
        }
        Ok(Self { major, minor })
    }
}

impl Toolchain for Nvrtc {
    fn version(&self) -> String {
        format!("NVRTC {}.{}", self.major, self.minor)
    }

    fn instructions(&self) -> &'static str {
        "ptx.cuh"
    }

    fn options(&self, architecture: &str) -> Vec<String> {
        let options = [
            &format!("-arch={architecture}"),
            "-std=c++17",
            "-default-device",
            "--minimal",
            "--diag-suppress=177,550",
            "--ptxas-options=-v",
        ];
        options.map(String::from).into()
    }

    fn compile(&self, source: &CStr, options: &[CString]) -> Result<Compiled, String> {
        let program = Program::new(source).map_err(|error| error.to_string())?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the program is live, and `pointers` holds that many strings, which outlive the call.
        let outcome =
            unsafe { sys::nvrtcCompileProgram(program.0, pointers.len() as i32, pointers.as_ptr()) };
        let log = program.fetch(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog);
        Compiled::new(check(outcome).is_ok(), program.fetch(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN), &log)
    }

    fn usage(&self, compiled: &Compiled, _: &str) -> Result<Usage> {
        let log = compiled.log.to_string_lossy();
        let number_before = |words: &str| {
            let numbers =
                log.match_indices(words).filter_map(|(at, _)| log[..at].rsplit(' ').next()?.parse().ok());
            numbers.max().unwrap_or(0)
        };
        Ok(Usage {
            registers: number_before(" registers"),
            spilled_bytes: number_before(" bytes spill stores"),
            serialized: log.contains("instructions are serialized"),
            ..Usage::default()
        })
    }
}

struct Program(nvrtcProgram);

impl Program {
    fn new(source: &CStr) -> Result<Self> {
        let mut program = null_mut();
        // SAFETY: both strings end in a zero byte and are copied by the call, and there are no headers.
        check(unsafe {
            sys::nvrtcCreateProgram(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null())
        })?;
        Ok(Self(program))
    }

    fn fetch(
        &self,
        size: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        contents: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Vec<u8> {
        let mut len = 0;
        // SAFETY: the program is live, and the buffer has the size that NVRTC has just asked for.
        unsafe {
            size(self.0, &mut len);
            let mut bytes = vec![0u8; len];
            if len > 0 {
                contents(self.0, bytes.as_mut_ptr().cast());
            }
            bytes
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live and never used again.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

fn check(result: nvrtcResult) -> Result<()> {
    match result {
        nvrtcResult::NVRTC_SUCCESS => Ok(()),
        _ => Err(Error::Device(format!("NVRTC failed with {result:?}; {REMEDY}"))),
    }
}

/// Once a library is loaded by its path, cudarc finds it by its name.
fn find_library() -> bool {
    // SAFETY: this only opens NVRTC, whose initialisers have no preconditions.
    let is_present = || unsafe { sys::is_culib_present() };
    let loads = |folder: &Path| {
        // Outside the search path NVRTC does not find its built-ins, unless they are loaded already.
        let files = ["libnvrtc-builtins.so.", "libnvrtc.so."].map(|prefix| entries(folder, prefix).min());
        // SAFETY: as above. The libraries are never closed, so no symbol of theirs dangles.
        let open = |file: PathBuf| unsafe { libloading::Library::new(file) }.map(std::mem::forget).is_ok();
        files.into_iter().all(|file| file.is_some_and(open))
    };
    match std::env::var_os("DACAPO_NVRTC") {
        Some(folder) => loads(Path::new(&folder)) && is_present(),
        None => is_present() || usual_folders().iter().any(|folder| loads(folder) && is_present()),
    }
}

fn usual_folders() -> Vec<PathBuf> {
    let prefixes =
        ["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os);
    let mut folders = Vec::new();
    for prefix in prefixes.map(PathBuf::from).chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from)) {
        folders.extend([prefix.join("lib64"), prefix.join("lib")]);
        for python in entries(&prefix.join("lib"), "python3") {
            folders.extend(
                ["cu13", "cuda_nvrtc"]
                    .map(|wheel| python.join("site-packages/nvidia").join(wheel).join("lib")),
            );
        }
    }
    folders
}

fn entries(folder: &Path, prefix: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let all = std::fs::read_dir(folder).into_iter().flatten().flatten();
    all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect::<Vec<_>>()
        .into_iter()
}
