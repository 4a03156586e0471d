//! An OUT_PROD outside any graph, with its inputs on the device. Only `dacapo ops` runs these.

use std::time::Duration;

use dacapo_gguf::BlockType;
use dacapo_graph::{Measurement, OutProd, Result};

use super::upload::upload_weights;
use crate::driver::cuda::{Cublas, Cuda, Sgemm};
use crate::driver::{Allocation, Call, Device, Queue};
use crate::plan::out_prod::standalone;
use crate::plan::region::Region;

/// From this many multiply-adds in an entry on, cuBLAS beats our kernel on an H100.
const CUBLAS_WORK: usize = 1 << 29;
/// The runs in one command graph, so that its own start does not count.
const RUNS: usize = 256;

pub struct StandaloneOutProd<'a> {
    // The queue is dropped first, so that nothing is freed while it still runs.
    queue: Box<dyn Queue>,
    call: Call,
    /// The same product, if the device is NVIDIA's and cuBLAS can express it.
    sgemm: Option<(&'a Cuda, Sgemm)>,
    out: Allocation,
    _inputs: [Allocation; 2],
}

impl<'a> StandaloneOutProd<'a> {
    /// `cuda` is the device's driver, if it is CUDA.
    pub fn new(device: &Device, cuda: Option<&'a Cuda>, product: &OutProd) -> Result<Self> {
        let (launch, fused) = standalone(product, device.target())?;
        let mut queue = device.driver.queue()?;
        let mut upload = |bytes: &[u8]| {
            let allocation = device.allocate(bytes.len())?;
            queue.upload(allocation.address, bytes).map(|()| allocation)
        };
        let a = match &fused {
            Some(fused) => upload_weights(device, fused)?,
            None => upload(
                &(0..product.a.groups).map(|group| product.a.group_data(group)).collect::<Vec<_>>().concat(),
            )?,
        };
        let (b, out) = (upload(&product.b.data)?, device.allocate(4 * product.len())?);
        // cuBLAS works on a stream of its own.
        queue.finish()?;
        let base = |_, region| match region {
            Region::Weights => a.address,
            Region::Staging => b.address,
            _ => out.address,
        };
        let call = device.calls(&[launch], base, None)?.remove(0);
        let sgemm = cuda.zip(as_sgemm(product, [a.address, b.address, out.address]));
        Ok(Self { queue, call, sgemm, out, _inputs: [a, b] })
    }

    pub fn run(mut self) -> Result<Vec<f32>> {
        let library = if self.prefers_cublas() { self.cublas()? } else { None };
        match library {
            Some((cublas, sgemm)) => cublas.record(&[sgemm])?.run()?,
            None => self.queue.launch(std::slice::from_ref(&self.call))?,
        }
        Ok(bytemuck::cast_slice(self.queue.download(self.out.address, self.out.bytes)?).to_vec())
    }

    /// Times what [`run`](Self::run) does, and then each way by itself if there are several.
    pub fn time(mut self, duration: Duration) -> Result<Vec<Measurement>> {
        let (library, prefers_cublas) = (self.cublas()?, self.prefers_cublas());
        let graph = self.queue.record(&vec![self.call.clone(); RUNS])?;
        let mut ours = || self.queue.replay(graph).and_then(|()| self.queue.finish()).map(|()| RUNS);
        let Some((cublas, sgemm)) = library else { return Ok(vec![Measurement::time("", duration, ours)?]) };

        let batched = cublas.record(&[sgemm; RUNS])?;
        let looped = cublas.record(&(0..RUNS).flat_map(|_| sgemm.entries()).collect::<Vec<_>>())?;
        let (batched, looped) = (|| batched.run().map(|()| RUNS), || looped.run().map(|()| RUNS));
        let share = duration / 4;
        Ok(vec![
            Measurement::time("", share, || if prefers_cublas { batched() } else { ours() })?,
            Measurement::time("our kernel", share, ours)?,
            Measurement::time("cublasSgemmStridedBatched", share, batched)?,
            Measurement::time("a loop of cublasSgemm", share, looped)?,
        ])
    }

    fn prefers_cublas(&self) -> bool {
        let work = |sgemm: Sgemm| sgemm.sizes.iter().map(|&size| size as usize).product::<usize>();
        self.sgemm.is_some_and(|(_, sgemm)| work(sgemm) >= CUBLAS_WORK)
    }

    fn cublas(&self) -> Result<Option<(Cublas, Sgemm)>> {
        let Some((cuda, sgemm)) = self.sgemm else { return Ok(None) };
        Ok(cuda.cublas()?.map(|cublas| (cublas, sgemm)))
    }
}

/// Possible for F32 with a contiguous axis in `b`, if both inputs move by one stride from entry to entry.
/// Counts past an int are left to our kernel.
fn as_sgemm(product: &OutProd, addresses: [u64; 3]) -> Option<Sgemm> {
    let (m, n, k, count) = (product.m(), product.n, product.k(), product.entries().iter().product::<usize>());
    let (b_pitch, b_has_rows_of_n) = match product.b.strides {
        [1, pitch, ..] if pitch >= n => (pitch, true),
        [pitch, 1, ..] if pitch >= k => (pitch, false),
        _ => return None,
    };
    let (group_step, b_step) = product.operands_of(1 % count);
    let is_even = (0..count).all(|entry| product.operands_of(entry) == (entry * group_step, entry * b_step));
    let [Ok(m), Ok(n), Ok(k), Ok(b_pitch), Ok(count)] = [m, n, k, b_pitch, count].map(i32::try_from) else {
        return None;
    };
    let strides =
        [group_step * product.m() * product.k(), b_step, product.m() * product.n].map(|stride| stride as i64);
    let is_f32 = [product.a.block_type, product.b.block_type] == [BlockType::F32; 2];
    (is_f32 && is_even).then_some(Sgemm {
        addresses,
        strides,
        sizes: [m, n, k],
        b_pitch,
        b_has_rows_of_n,
        count,
    })
}
