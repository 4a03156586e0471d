//! The kernels, each written once for every instruction set.

mod attention;
mod block_sums;
mod blocking;
mod delta_chunk;
mod float;
mod formats;
mod integer;
mod math;
mod product;
mod q8_cache;
mod quantize;
mod recurrent;
mod repack;
mod rows;
mod unpack;

use dacapo_gguf::BlockType;
use dacapo_graph::{Graph, Limits};

pub use attention::AttentionNeeds;
pub use quantize::quantized_width;

use crate::frame::Frame;
use crate::plan::{Kind, Plan, Stage};
use crate::simd::{Pair, Simd, Wide};

/// The kernels of one instruction set.
pub trait Kernels: Send + Sync {
    fn name(&self) -> &'static str;
    /// Makes a tile of up to 16 rows as a file stores them.
    fn repack(&self, block_type: BlockType, rows: &[u8], tile: &mut [u8]);
    fn run(&self, frame: &Frame<'_>, stage: &Stage, lists: &mut WorkLists);
}

/// Sets that differ only in some of their vectors share the other kernels' code.
#[derive(Clone, Copy)]
pub struct InstructionSet<S, W, I> {
    pub name: &'static str,
    /// For work within a row.
    pub narrow: S,
    /// For tiles of floats.
    pub floats: W,
    /// For tiles of quantized weights.
    pub integers: I,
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
            Kind::RowWork => rows::run(self.narrow, quantize::quantize::<S, I>, frame, stage),
            Kind::Products => product::run(*self, frame, stage, &mut lists.products),
            Kind::Attention => attention::run(self.floats, frame, first, &mut lists.queries),
            Kind::Convolution => recurrent::convolution(self.floats, frame, first),
            Kind::DeltaNet => recurrent::delta_net(self.floats, frame, first),
        }
    }
}

/// Room for the lists by which stages share out their work, reserved for the largest step.
pub struct WorkLists {
    products: product::Batches,
    queries: Vec<attention::QueryBlock>,
}

impl WorkLists {
    pub fn new(graph: &Graph, plan: &Plan, limits: &Limits) -> Self {
        Self {
            products: product::Batches::new(graph, plan, limits),
            queries: Vec::with_capacity(limits.tokens),
        }
    }
}
