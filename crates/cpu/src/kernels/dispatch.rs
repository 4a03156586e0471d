//! Chooses the instruction set, and runs each stage with its kernel.

use std::sync::Arc;

use dacapo_gguf::BlockType;
use dacapo_graph::{Graph, Limits};

use super::frame::Frame;
use super::quant::{activations, repack};
use super::stage::{Kind, Stage};
use super::{attention, gemm, recurrent, rowwise};
use crate::simd::{self, InstructionSet, Pair, Portable, Simd, Wide};

/// The kernels of one instruction set.
pub trait Kernels: Send + Sync {
    fn name(&self) -> &'static str;
    /// Makes a tile of up to 16 rows as a file stores them.
    fn repack(&self, block_type: BlockType, rows: &[u8], tile: &mut [u8]);
    fn run(&self, frame: &Frame<'_>, stage: &Stage, lists: &mut WorkLists);
}

/// The kernels that this processor runs, best first.
pub fn available() -> Vec<Arc<dyn Kernels>> {
    let mut sets = Vec::new();
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = simd::Avx2::<false>::detect() {
        sets.extend(simd::Avx512::detect().map(|wide| set("avx512-vnni", avx2, wide, wide)));
        sets.extend(simd::Avx2::<true>::detect().map(|vnni| set("avx-vnni", avx2, Pair(avx2), Pair(vnni))));
        sets.push(set("avx2", avx2, Pair(avx2), Pair(avx2)));
    }
    #[cfg(target_arch = "aarch64")]
    if let Some(narrow) = simd::Neon::detect().map(Pair::<_, { simd::LANES }>) {
        sets.push(set("neon", narrow, Pair(narrow), Pair(narrow)));
    }
    sets.push(set("portable", Portable, Pair(Portable::<false>), Pair(Portable::<false>)));
    sets
}

pub fn set(
    name: &'static str,
    narrow: impl Simd,
    floats: impl Wide,
    integers: impl Wide,
) -> Arc<dyn Kernels> {
    Arc::new(InstructionSet { name, narrow, floats, integers })
}

impl<S: Simd, W: Wide, I: Wide> Kernels for InstructionSet<S, W, I> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn repack(&self, block_type: BlockType, rows: &[u8], tile: &mut [u8]) {
        repack::repack(Pair(self.narrow), block_type, rows, tile);
    }

    fn run(&self, frame: &Frame<'_>, stage: &Stage, lists: &mut WorkLists) {
        let first = &stage.instructions[0];
        match stage.kind {
            Kind::RowWise => rowwise::run(self.narrow, activations::quantize::<S, I>, frame, stage),
            Kind::Gemm => gemm::run(*self, frame, stage, &mut lists.products),
            Kind::Attention => attention::run(self.floats, frame, first, &mut lists.queries),
            Kind::Convolution => recurrent::convolution(self.floats, frame, first),
            Kind::DeltaNet => recurrent::delta_net(self.floats, frame, first),
        }
    }
}

/// The lists with which stages partition their work. They are reserved for the largest step.
pub struct WorkLists {
    products: gemm::Batches,
    queries: Vec<attention::QueryBlock>,
}

impl WorkLists {
    pub fn new(graph: &Graph, stages: &[Stage], limits: &Limits) -> Self {
        Self {
            products: gemm::Batches::new(graph, stages, limits),
            queries: Vec::with_capacity(limits.tokens),
        }
    }
}
