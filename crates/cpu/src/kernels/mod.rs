//! The kernels, each written once for every instruction set.

mod attention;
mod decoded;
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

pub use formats::has_tiles;

use dacapo_gguf::BlockType;
use dacapo_graph::{Graph, Limits};

pub use attention::AttentionNeeds;
pub use quantize::quantized_width;

use crate::frame::Frame;
use crate::plan::{Kind, Plan, Stage};
use crate::simd::Simd;

/// The kernels of one instruction set.
pub trait Kernels: Send + Sync {
    fn name(&self) -> &'static str;
    /// Makes a tile of up to 16 rows as a file stores them.
    fn repack(&self, block_type: BlockType, rows: &[u8], tile: &mut [u8]);
    fn run(&self, frame: &Frame<'_>, stage: &Stage, lists: &mut WorkLists);
}

impl<S: Simd> Kernels for S {
    fn name(&self) -> &'static str {
        S::NAME
    }

    fn repack(&self, block_type: BlockType, rows: &[u8], tile: &mut [u8]) {
        repack::repack(*self, block_type, rows, tile);
    }

    fn run(&self, frame: &Frame<'_>, stage: &Stage, lists: &mut WorkLists) {
        let first = &stage.instructions[0];
        match stage.kind {
            Kind::RowWork => rows::run(*self, frame, stage),
            Kind::Products => product::run(*self, frame, stage, &mut lists.products),
            Kind::Attention => attention::run(*self, frame, first, &mut lists.queries),
            Kind::Convolution => recurrent::convolution(*self, frame, first),
            Kind::DeltaNet => recurrent::delta_net(*self, frame, first),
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
