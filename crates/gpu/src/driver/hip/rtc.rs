//! Finds hipRTC and compiles kernels with it.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;
use std::sync::OnceLock;

use dacapo_graph::{Error, Result};

use super::disassembly;
use super::library::{REMEDY, runtime, version_of};
use super::sys::{self, HIPRTC_SUCCESS, Rtc, hiprtcProgram, hiprtcResult};
use crate::driver::jit::{Compiled, Toolchain, Usage};

pub struct Hiprtc {
    rtc: &'static Rtc,
    version: String,
}

impl Hiprtc {
    pub fn open() -> Result<Self> {
        static FOUND: OnceLock<Option<Rtc>> = OnceLock::new();
        let found =
            FOUND.get_or_init(|| sys::files_of("hiprtc", [7, 6]).find_map(|file| Rtc::load(&file).ok()));
        let rtc = found.as_ref().ok_or_else(|| {
            Error::Device(format!(
                "hipRTC, which compiles the kernels for AMD's GPUs, was not found; {REMEDY}"
            ))
        })?;
        // hipRTC's own version is the same in all releases, but it comes with the runtime.
        Ok(Self { rtc, version: version_of(runtime()?)? })
    }

    fn fetch(
        &self,
        program: hiprtcProgram,
        size: unsafe extern "C" fn(hiprtcProgram, *mut usize) -> hiprtcResult,
        contents: unsafe extern "C" fn(hiprtcProgram, *mut c_char) -> hiprtcResult,
    ) -> Result<Vec<u8>, String> {
        let mut len = 0;
        // SAFETY: the program is live, and the buffer has the size that hipRTC has just asked for.
        unsafe {
            self.check(size(program, &mut len))?;
            let mut bytes = vec![0u8; len];
            if len > 0 {
                self.check(contents(program, bytes.as_mut_ptr().cast()))?;
            }
            Ok(bytes)
        }
    }

    fn check(&self, result: hiprtcResult) -> Result<(), String> {
        if result == HIPRTC_SUCCESS {
            return Ok(());
        }
        // SAFETY: the result is a static string, also for unknown codes.
        Err(unsafe { CStr::from_ptr((self.rtc.hiprtcGetErrorString)(result)) }.to_string_lossy().into())
    }
}

impl Toolchain for Hiprtc {
    fn version(&self) -> String {
        format!("hipRTC {}", self.version)
    }

    fn options(&self, architecture: &str) -> Vec<String> {
        let options = [
            &format!("--offload-arch={architecture}"),
            "--hiprtc-no-builtin-header",
            "-std=c++17",
            "-O3",
            "-fno-strict-aliasing",
            // Packing f32 arithmetic into vectors gains nothing here, and ties registers together.
            "-fno-slp-vectorize",
            "-w",
            "-fno-caret-diagnostics",
            "-Rpass-analysis=kernel-resource-usage",
        ];
        options.map(String::from).into()
    }

    fn compile(&self, source: &CStr, options: &[CString]) -> Result<Compiled, String> {
        let (rtc, mut program) = (self.rtc, hiprtcProgram::default());
        let mut pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: all strings end in a zero byte and outlive the calls, and there are no headers. The
        // program is destroyed whatever happens, and not used after that.
        unsafe {
            let name = c"kernel.hip".as_ptr();
            self.check((rtc.hiprtcCreateProgram)(
                &mut program,
                source.as_ptr(),
                name,
                0,
                null_mut(),
                null_mut(),
            ))?;
            let outcome =
                self.check((rtc.hiprtcCompileProgram)(program, pointers.len() as i32, pointers.as_mut_ptr()));
            let log = self.fetch(program, rtc.hiprtcGetProgramLogSize, rtc.hiprtcGetProgramLog);
            let code = outcome.and_then(|()| self.fetch(program, rtc.hiprtcGetCodeSize, rtc.hiprtcGetCode));
            (rtc.hiprtcDestroyProgram)(&mut program);
            match code {
                Ok(code) => Compiled::new(true, code, &log?),
                Err(cause) => Compiled::new(false, Vec::new(), &[cause.as_bytes(), b"\n", &log?].concat()),
            }
        }
    }

    fn usage(&self, compiled: &Compiled, architecture: &str) -> Result<Usage> {
        let log = compiled.log.to_string_lossy();
        let number_after = |label: &str| log.split_once(label)?.1.split_whitespace().next()?.parse().ok();
        let read = || {
            let opcodes = disassembly::opcodes(&compiled.code, architecture)?;
            let count = |part: &str| opcodes.iter().filter(|opcode| opcode.contains(part)).count();
            Some(Usage {
                registers: number_after(" VGPRs:")?,
                spilled_bytes: number_after("ScratchSize [bytes/lane]:")?,
                serialized: false,
                wmma: count("v_wmma_"),
                dots: count("_dot2"),
            })
        };
        read().ok_or_else(|| {
            Error::Device(format!("what {} compiled cannot be read back; {REMEDY}", self.version()))
        })
    }
}
