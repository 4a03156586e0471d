//! The two products of cuBLAS that OUT_PROD uses where it is installed. Nothing needs it.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;

use dacapo_graph::{Error, Result};
use libloading::Library;

use crate::driver::Sgemm;

const FILES: [&str; 4] = ["libcublas.so.13", "libcublas.so.12", "cublas64_13.dll", "cublas64_12.dll"];
const TF32_TENSOR_OP_MATH: i32 = 3;

type Handle = *mut c_void;
type Scalar = *const f32;
#[rustfmt::skip]
type Single = unsafe extern "C" fn(Handle, i32, i32, i32, i32, i32, Scalar, u64, i32, u64, i32, Scalar, u64, i32) -> i32;
#[rustfmt::skip]
type Batched = unsafe extern "C" fn(Handle, i32, i32, i32, i32, i32, Scalar, u64, i32, i64, u64, i32, i64, Scalar, u64, i32, i64, i32) -> i32;

/// A handle that works on one stream. The stream's context must be current for all its methods.
pub struct Cublas {
    library: &'static Library,
    handle: Handle,
}

// SAFETY: a handle may be used from any thread on which its context is current.
unsafe impl Send for Cublas {}

impl Cublas {
    /// `None` if the library is not installed.
    pub fn open(stream: *mut c_void) -> Result<Option<Self>> {
        static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
        // SAFETY: loading runs the vendor's initialisers, and the library is never unloaded.
        let found =
            LIBRARY.get_or_init(|| FILES.into_iter().find_map(|file| unsafe { Library::new(file) }.ok()));
        let Some(library) = found else { return Ok(None) };
        let mut cublas = Self { library, handle: null_mut() };
        // SAFETY: the types are those of cublas_api.h, and the stream outlives the handle.
        unsafe {
            check(cublas.symbol::<unsafe extern "C" fn(*mut Handle) -> i32>("cublasCreate_v2")?(
                &mut cublas.handle,
            ))?;
            check(cublas
                .symbol::<unsafe extern "C" fn(Handle, *mut c_void) -> i32>("cublasSetStream_v2")?(
                cublas.handle,
                stream,
            ))?;
            check(cublas.symbol::<unsafe extern "C" fn(Handle, i32) -> i32>("cublasSetMathMode")?(
                cublas.handle,
                TF32_TENSOR_OP_MATH,
            ))?;
        }
        Ok(Some(cublas))
    }

    pub fn multiply(&self, gemm: &Sgemm) -> Result<()> {
        let Sgemm { addresses: [a, b, out], strides, sizes: [m, n, k], b_pitch, b_has_rows_of_n, count } =
            *gemm;
        let (handle, turn_b, one, zero) = (self.handle, i32::from(b_has_rows_of_n), &1.0, &0.0);
        // SAFETY: the types are those of cublas_api.h, and a `Gemm` describes allocations that outlive the work.
        check(unsafe {
            match count {
                1 => self.symbol::<Single>("cublasSgemm_v2")?(
                    handle, 0, turn_b, m, n, k, one, a, m, b, b_pitch, zero, out, m,
                ),
                _ => self.symbol::<Batched>("cublasSgemmStridedBatched")?(
                    handle, 0, turn_b, m, n, k, one, a, m, strides[0], b, b_pitch, strides[1], zero, out, m,
                    strides[2], count,
                ),
            }
        })
    }

    /// # Safety
    /// `T` must be the function's type.
    unsafe fn symbol<T: Copy>(&self, name: &str) -> Result<T> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        let found = unsafe { self.library.get::<T>(name) };
        found
            .map(|symbol| *symbol)
            .map_err(|_| Error::Device(format!("cuBLAS lacks {name}; install it again")))
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: the type is that of cublas_api.h, and the handle is not used again.
        let _ = unsafe {
            self.symbol::<unsafe extern "C" fn(Handle) -> i32>("cublasDestroy_v2")
                .map(|destroy| destroy(self.handle))
        };
    }
}

fn check(status: i32) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::Device(format!(
            "cuBLAS failed with status {status}; check that it matches the driver"
        ))),
    }
}
