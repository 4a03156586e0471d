//! What kernels see of a step.

use std::ops::Range;

use dacapo_graph::{Graph, Node, Rows, Span};

use super::stage::{Action, Buffer, Home, Instruction};
use crate::layout::kv_cache::CacheLayout;
use crate::layout::weights::Weights;
use crate::sys::pool::Pool;
use crate::sys::region::Region;

/// An executor's memory.
pub struct Memory {
    pub arena: Region,
    /// `thread_words` for each thread.
    pub scratch: Region,
    pub thread_words: usize,
    /// Attention's partial results, while threads share one sequence's keys.
    pub partials: Region,
    pub partial_words: usize,
    pub caches: Region,
    pub states: Region,
    pub layout: CacheLayout,
}

/// Where a row comes from.
#[derive(Clone, Copy)]
pub struct Origin {
    pub span: usize,
    pub position: usize,
    pub token: u32,
    /// Its index among the token rows.
    pub token_row: usize,
}

pub struct Frame<'a> {
    pub graph: &'a Graph,
    pub weights: &'a Weights,
    pub memory: &'a Memory,
    pub pool: &'a Pool,
    pub spans: &'a [Span<'a>],
    pub tokens: &'a [Origin],
    pub outputs: &'a [Origin],
    /// The rows of [`Op::Input`](dacapo_graph::Op::Input).
    pub handed_over: &'a [f32],
    /// See [`Limits::deterministic`](dacapo_graph::Limits::deterministic).
    pub deterministic: bool,
}

/// All rows of a buffer.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    values: &'a [f32],
    stride: usize,
}

impl<'a> Matrix<'a> {
    /// `len` values of a row, from its `start`th on.
    #[inline(always)]
    pub fn part(self, row: usize, start: usize, len: usize) -> &'a [f32] {
        &self.values[row * self.stride + start..][..len]
    }
}

impl<'a> Frame<'a> {
    pub fn origins(&self, rows: Rows) -> &'a [Origin] {
        if rows == Rows::Tokens { self.tokens } else { self.outputs }
    }

    /// The token rows of a span.
    pub fn span_rows(&self, span: usize) -> Range<usize> {
        let start = self.tokens.partition_point(|origin| origin.span < span);
        start..start + self.spans[span].tokens.len()
    }

    /// Panics for row work that no node asked for.
    pub fn node(&self, instruction: &Instruction) -> &'a Node {
        let Action::Node(id) = instruction.action else { unreachable!("only row work lacks a node") };
        &self.graph[id]
    }

    /// An input of an instruction that is not row work. Earlier stages made it, and the plan lets
    /// nothing write over it before this stage ends.
    pub fn input(&self, instruction: &Instruction, index: usize) -> Matrix<'a> {
        let Buffer { home, start, width } = instruction.inputs[index];
        let rows = self.origins(self.node(instruction).rows).len();
        let (region, stride, len) = match home {
            Home::Arena => (&self.memory.arena, width, rows * width),
            Home::Weights => (&self.weights.region, 0, width),
            Home::Thread => unreachable!("only row work keeps values in a thread"),
        };
        // SAFETY: as above, nothing writes an input during its stage.
        Matrix { values: unsafe { region.get(start, len) }, stride }
    }

    /// `len` values of the output of an instruction that is not row work, counted over all its rows.
    ///
    /// # Safety
    /// No other slice of these values may be alive.
    #[inline(always)]
    pub unsafe fn output(&self, instruction: &Instruction, start: usize, len: usize) -> &'a mut [f32] {
        // SAFETY: the plan keeps other buffers away, and the caller other slices of this one.
        unsafe { self.memory.arena.get_mut(instruction.output.start + start, len) }
    }
}
