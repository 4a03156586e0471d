//! cuBLAS's SGEMM, which `dacapo ops` compares OUT_PROD with and uses for its largest cases. No model needs it.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::cublas::CudaBlas;
use cudarc::cublas::result::{self, CublasError};
use cudarc::cublas::sys::{self, cublasMath_t, cublasOperation_t as Operation};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaGraph, CudaStream, DriverError};
use dacapo_graph::{Error, Result};

use super::context::{enter_locked, failure};

/// A batch of F32 products in BLAS's terms: `out[m, n]` from `a[m, k]` and `b`, with `m` contiguous.
#[derive(Clone, Copy)]
pub struct Sgemm {
    /// Of `a`, `b` and the result.
    pub addresses: [u64; 3],
    /// Of the same three, in values from entry to entry.
    pub strides: [i64; 3],
    /// `m`, `n` and `k`.
    pub sizes: [i32; 3],
    pub b_pitch: i32,
    /// Otherwise they are of `k`.
    pub b_has_rows_of_n: bool,
    pub count: i32,
}

impl Sgemm {
    /// Each entry as a product of its own.
    pub fn entries(self) -> impl Iterator<Item = Self> {
        (0..i64::from(self.count)).map(move |entry| {
            let addresses =
                [0, 1, 2].map(|side| self.addresses[side] + 4 * (entry * self.strides[side]) as u64);
            Self { addresses, count: 1, ..self }
        })
    }
}

/// A handle with a stream of its own.
pub struct Cublas {
    blas: CudaBlas,
    stream: Arc<CudaStream>,
}

/// Products that have been captured as one CUDA graph.
pub struct Recorded<'a> {
    cublas: &'a Cublas,
    graph: CudaGraph,
}

impl Cublas {
    pub(super) fn open(context: &Arc<CudaContext>) -> Result<Option<Self>> {
        // SAFETY: this only opens the library, whose initialisers have no preconditions.
        if !unsafe { sys::is_culib_present() } {
            return Ok(None);
        }
        let _locked = enter_locked(context)?;
        let stream = context.new_stream().map_err(driver_failure)?;
        let blas = CudaBlas::new(stream.clone()).map_err(cublas_failure)?;
        // SAFETY: the handle is live.
        let status =
            unsafe { sys::cublasSetMathMode(*blas.handle(), cublasMath_t::CUBLAS_TF32_TENSOR_OP_MATH) };
        status.result().map_err(cublas_failure)?;
        Ok(Some(Self { blas, stream }))
    }

    /// Their allocations must outlive the result.
    pub fn record(&self, products: &[Sgemm]) -> Result<Recorded<'_>> {
        let _locked = enter_locked(self.stream.context())?;
        // cuBLAS allocates on first use, which it cannot do during a capture.
        self.multiply(&products[0])?;
        self.stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
            .map_err(driver_failure)?;
        let launched = products.iter().try_for_each(|product| self.multiply(product));
        let graph = self.stream.end_capture(CUgraphInstantiate_flags(0)).map_err(driver_failure);
        let graph = launched
            .and(graph)?
            .ok_or_else(|| Error::Device("CUDA captured no graph of cuBLAS's work".into()))?;
        Ok(Recorded { cublas: self, graph })
    }

    fn multiply(&self, product: &Sgemm) -> Result<()> {
        let Sgemm { addresses: [a, b, out], strides, sizes: [m, n, k], b_pitch, b_has_rows_of_n, count } =
            *product;
        let (handle, of_a) = (*self.blas.handle(), Operation::CUBLAS_OP_N);
        let of_b = if b_has_rows_of_n { Operation::CUBLAS_OP_T } else { Operation::CUBLAS_OP_N };
        let (a, b, out) = (a as *const f32, b as *const f32, out as *mut f32);
        // SAFETY: the handle is live, and an `Sgemm` describes allocations that outlive the work.
        let done = unsafe {
            match count {
                1 => result::sgemm(handle, of_a, of_b, m, n, k, &1.0, a, m, b, b_pitch, &0.0, out, m),
                _ => result::sgemm_strided_batched(
                    handle, of_a, of_b, m, n, k, &1.0, a, m, strides[0], b, b_pitch, strides[1], &0.0, out,
                    m, strides[2], count,
                ),
            }
        };
        done.map_err(cublas_failure)
    }
}

impl Recorded<'_> {
    /// Runs the products, and waits for them.
    pub fn run(&self) -> Result<()> {
        self.graph.launch().and_then(|()| self.cublas.stream.synchronize()).map_err(driver_failure)
    }
}

fn driver_failure(error: DriverError) -> Error {
    failure(error.0)
}

fn cublas_failure(error: CublasError) -> Error {
    Error::Device(format!("cuBLAS failed with {:?}; check that it matches the driver", error.0))
}
