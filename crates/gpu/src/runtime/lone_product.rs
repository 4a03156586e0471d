//! An OUT_PROD by itself, with its operands on the device, for checks and benchmarks.

use std::sync::Arc;
use std::time::Duration;

use dacapo_gguf::BlockType;
use dacapo_graph::{Graph, Measurement, OutProd, Result, WeightId};

use crate::Target;
use crate::driver::{Allocation, Call, Card, CommandGraph, Queue, Sgemm};
use crate::plan::fusion::Fused;
use crate::plan::launch::{Launch, Place};
use crate::plan::out_prod::{Contraction, OutProdInput, Source};
use crate::plan::weights::Contents;
use crate::runtime::repack;

/// From this many multiply-adds in an entry on, the vendor's library beats our kernel on an H100.
const LIBRARY_WORK: usize = 1 << 29;
/// The runs in one graph, so that its own start does not count.
const RUNS: usize = 256;

pub struct LoneProduct {
    // The queue goes first, so that nothing is freed while it still runs.
    queue: Box<dyn Queue>,
    call: Call,
    /// The same product, if the vendor's library can express it.
    gemm: Option<Sgemm>,
    out: Allocation,
    _operands: [Allocation; 2],
}

/// The launch, and unless `a` is F32, the layout that it has to be brought into.
pub fn lower(product: &OutProd, target: &Target) -> Result<(Launch, Option<Fused>)> {
    let (m, k, [inner, _]) = (product.m(), product.k(), product.batch);
    let fused = (product.a.block_type != BlockType::F32).then(|| {
        let graph = Arc::new(Graph { weights: vec![product.a.clone()], ..Graph::default() });
        let mut fused = Fused::new(graph.clone());
        fused.weights.matrix(&graph, Contents::Stacked(vec![WeightId(0)]));
        fused
    });
    let a = match &fused {
        Some(fused) => Source::Resident(&fused.weights.matrices[0], inner),
        None => Source::Strided {
            first: Place::Weights.at(0),
            is_f32: true,
            strides: [1, m, m * k, inner * m * k],
        },
    };
    let is_f32 = product.b.block_type == BlockType::F32;
    let b = Source::Strided { first: Place::Staging.at(0), is_f32, strides: product.b.strides };
    let contraction = Contraction {
        a: OutProdInput { source: a, width: m, repeats: product.repeats },
        b: OutProdInput { source: b, width: product.n, repeats: [1; 2] },
        terms: k,
        live_k: None,
        entries: product.entries(),
        out: Place::Logits.at(0),
        adds: false,
    };
    Ok((contraction.launch(target)?, fused))
}

impl LoneProduct {
    pub fn new(card: &Card, product: &OutProd) -> Result<Self> {
        let (launch, fused) = lower(product, card.driver.target())?;
        let mut queue = card.driver.queue()?;
        let mut upload = |pieces: &[&[u8]]| {
            let (bytes, allocation) =
                (pieces.concat(), card.allocate(pieces.iter().map(|piece| piece.len()).sum())?);
            queue.upload(allocation.address, &bytes).map(|()| allocation)
        };
        let a = match &fused {
            Some(fused) => repack::upload(card, fused)?,
            None => {
                upload(&(0..product.a.groups).map(|group| product.a.group_data(group)).collect::<Vec<_>>())?
            }
        };
        let (b, out) = (upload(&[&product.b.data])?, card.allocate(4 * product.len())?);
        let base = |_, place| match place {
            Place::Weights => a.address,
            Place::Staging => b.address,
            _ => out.address,
        };
        let call = card.calls(&[launch], base, None)?.remove(0);
        let gemm = as_gemm(product, [a.address, b.address, out.address]);
        Ok(Self { queue, call, gemm, out, _operands: [a, b] })
    }

    pub fn run(mut self) -> Result<Vec<f32>> {
        match self.library_if_faster(1)? {
            Some(recording) => self.queue.replay(recording)?,
            None => self.queue.launch(std::slice::from_ref(&self.call))?,
        }
        Ok(bytemuck::cast_slice(self.queue.download(self.out.address, self.out.bytes)?).to_vec())
    }

    /// As [`run`](Self::run) does it, and then each way by itself where there are several.
    pub fn time(mut self, duration: Duration) -> Result<Vec<Measurement>> {
        let own = self.queue.record(&vec![self.call.clone(); RUNS])?;
        let mut ways = vec![("", self.library_if_faster(RUNS)?.unwrap_or(own))];
        if let Some(gemm) = self.gemm
            && let Some(batched) = self.queue.record_gemms(&vec![gemm; RUNS])?
        {
            let looped: Vec<_> = (0..RUNS).flat_map(|_| gemm.entries()).collect();
            ways.extend([("our kernel", own), ("cublasSgemmStridedBatched", batched)]);
            ways.extend(self.queue.record_gemms(&looped)?.map(|looped| ("a loop of cublasSgemm", looped)));
        }
        let share = duration / ways.len() as u32;
        let time = |(way, recording)| {
            Measurement::time(way, share, || {
                self.queue.replay(recording).and_then(|()| self.queue.finish()).map(|()| RUNS)
            })
        };
        ways.into_iter().map(time).collect()
    }

    fn library_if_faster(&mut self, runs: usize) -> Result<Option<CommandGraph>> {
        let is_large =
            |gemm: &Sgemm| gemm.sizes.iter().map(|&size| size as usize).product::<usize>() >= LIBRARY_WORK;
        self.gemm.filter(is_large).map_or(Ok(None), |gemm| self.queue.record_gemms(&vec![gemm; runs]))
    }
}

/// Possible for F32 with a contiguous axis in `b`, if both sides move by one stride from entry to entry.
/// Counts past an int are left to our kernel.
fn as_gemm(product: &OutProd, addresses: [u64; 3]) -> Option<Sgemm> {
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
