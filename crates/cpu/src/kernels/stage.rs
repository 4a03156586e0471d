//! What a plan tells the kernels: stages of instructions, and the buffers that they read and write.

use std::sync::Arc;

use dacapo_gguf::BlockType;
use dacapo_graph::{NodeId, Rope, Rows, Shape};

pub struct Stage {
    pub kind: Kind,
    pub rows: Rows,
    pub instructions: Vec<Instruction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    RowWise,
    Gemm,
    Attention,
    Convolution,
    DeltaNet,
}

/// Its output overlaps nothing else that is in use while it runs.
pub struct Instruction {
    pub action: Action,
    pub inputs: Vec<Buffer>,
    pub output: Buffer,
}

#[derive(Clone, PartialEq)]
pub enum Action {
    /// The node's operation, with these changes to its inputs: a rope also gets its `Angles`, a
    /// convolution also gets its taps, and a product with quantized weights gets its first `Quantize`d.
    Node(NodeId),
    /// The cosines and then the sines for the row's position.
    Angles(Arc<Rope>),
    /// Each head as 8-bit levels, ready for weights of this type.
    Quantize(BlockType, Shape),
    Copy,
}

/// Rows of 32-bit words.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub location: Location,
    pub start: usize,
    pub width: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// All rows, end to end.
    Arena,
    /// The current row, in the scratch of the thread that has it.
    Thread,
    /// One row that stands for all, among the weights.
    Weights,
}
