//! A graph as a list of stages, with a place for every value. One plan serves steps of every size.
//!
//! A stage is one job for the threads. Work that stays within a row is fused: a thread takes a row
//! through all the stage's instructions, and values that no other stage reads never leave its
//! scratch. Products that do not depend on each other also share a stage.

mod describe;
mod lower;
mod place;

use std::sync::Arc;

use dacapo_gguf::BlockType;
use dacapo_graph::{NodeId, Rope, Rows, Shape};

pub struct Plan {
    pub stages: Vec<Stage>,
    pub logits: Buffer,
    pub arena_words: usize,
    /// What each thread needs for the buffers whose home is [`Home::Thread`].
    pub thread_words: usize,
}

pub struct Stage {
    pub kind: Kind,
    pub rows: Rows,
    pub instructions: Vec<Instruction>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    RowWork,
    Products,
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
    pub home: Home,
    pub start: usize,
    pub width: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// All rows, end to end.
    Arena,
    /// The current row, in the scratch of the thread that has it.
    Thread,
    /// One row that stands for all, among the weights.
    Weights,
}
