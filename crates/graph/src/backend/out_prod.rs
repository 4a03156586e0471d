//! OUT_PROD, the product that gradients are made of: for each entry of a batch,
//! `out[m, n] = sum over k of a[m, k] * b[n, k]`. Axes are in ggml's order, the fastest first.

use std::time::{Duration, Instant};

use dacapo_gguf::{BlockType, Bytes};

use crate::error::Result;
use crate::ir::{Training, Weight};

/// F32 or F16 values in any order.
#[derive(Clone)]
pub struct Strided {
    pub block_type: BlockType,
    pub data: Bytes,
    /// In values, along `n`, `k` and the two axes of the batch.
    pub strides: [usize; 4],
}

impl Strided {
    /// All of `data`, in the order in which it is stored.
    pub fn values(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.data.len() / self.block_type.bytes_for(1)];
        self.block_type.decode(&self.data, &mut values);
        values
    }
}

#[derive(Clone)]
pub struct OutProd {
    /// Has a group for each entry of `batch`, `k` rows and `m` columns.
    pub a: Weight,
    /// Has `batch * repeats` entries, as the result does.
    pub b: Strided,
    pub n: usize,
    pub batch: [usize; 2],
    /// How many neighbouring entries along each axis share one of `a`.
    pub repeats: [usize; 2],
}

impl OutProd {
    pub const NAME: &str = Training::OUT_PROD;

    /// A single entry, whose `b` has these strides along `n` and `k`.
    pub(crate) fn single(a: Weight, b: &[f32], n: usize, strides: [usize; 2]) -> Self {
        let data = dacapo_gguf::Tensor::from_f32("", [b.len()], BlockType::F32, b).data;
        let b = Strided { block_type: BlockType::F32, data, strides: [strides[0], strides[1], 0, 0] };
        Self { a, b, n, batch: [1; 2], repeats: [1; 2] }
    }

    pub fn m(&self) -> usize {
        self.a.columns
    }

    pub fn k(&self) -> usize {
        self.a.rows
    }

    /// The result's batch size along each of the two axes.
    pub fn entries(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.batch[axis] * self.repeats[axis])
    }

    /// The values in the result.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.m() * self.n * self.entries().iter().product::<usize>()
    }

    /// For an entry of the result: its group of `a`, and where its part of `b` starts.
    pub fn operands_of(&self, entry: usize) -> (usize, usize) {
        let (inner, outer) = (entry % self.entries()[0], entry / self.entries()[0]);
        let group = outer / self.repeats[1] * self.batch[0] + inner / self.repeats[0];
        (group, inner * self.b.strides[2] + outer * self.b.strides[3])
    }
}

/// The timing of one implementation of an operation.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    /// Names the implementation. It is empty for the one that the back end would choose.
    pub way: &'static str,
    pub runs: usize,
    /// The mean time of one run.
    pub time: Duration,
}

impl Measurement {
    /// Repeats `work` for about `duration`, after a warm-up. `work` returns the number of runs that it made.
    pub fn time(
        way: &'static str,
        duration: Duration,
        mut work: impl FnMut() -> Result<usize>,
    ) -> Result<Self> {
        work()?;
        let (start, mut runs) = (Instant::now(), 0);
        while runs == 0 || start.elapsed() < duration {
            runs += work()?;
        }
        Ok(Self { way, runs, time: start.elapsed().div_f64(runs as f64) })
    }
}
