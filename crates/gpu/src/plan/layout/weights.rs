//! Where each weight lies in the one allocation that holds them all.

use std::collections::{BTreeSet, HashMap};
use std::ops::Index;
use std::sync::Arc;

use dacapo_gguf::BlockType;
use dacapo_graph::{Graph, Rope, WeightId};

use crate::plan::region::{Cursor, Pointer, Region};
use crate::select::tiles::{K_TILE, MMA_STEP, MatrixShape, ROW_TILE};

/// The weights that a matrix is made of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contents {
    /// One after the other, each starting a new row tile, as for a fused QKV projection.
    Stacked(Vec<WeightId>),
    /// A row of the gate, then the same row of the up projection.
    Interleaved(WeightId, WeightId),
    /// In F16, which each training step writes anew.
    Transposed(WeightId),
    /// Likewise, a factor of an adapter that a GEMM adds to its own result. It has only the MMA steps that its
    /// rank needs.
    LoraUp { weight: WeightId, transposed: bool },
}

impl Contents {
    pub fn weights(&self) -> Vec<WeightId> {
        match self {
            Self::Stacked(weights) => weights.clone(),
            &Self::Interleaved(even, odd) => vec![even, odd],
            &(Self::Transposed(weight) | Self::LoraUp { weight, .. }) => vec![weight],
        }
    }

    /// Those that each K tile has.
    pub fn mma_steps(&self, graph: &Graph) -> usize {
        let columns = match *self {
            Self::LoraUp { weight, transposed: true } => graph[weight].rows,
            Self::LoraUp { weight, transposed: false } => graph[weight].columns,
            _ => K_TILE,
        };
        columns.div_ceil(MMA_STEP)
    }

    fn shape(&self, graph: &Graph) -> MatrixShape {
        let first = &graph[self.weights()[0]];
        let (block_type, rows, columns) = match self {
            Self::Stacked(weights) if weights.len() == 1 => (first.block_type, first.rows, first.columns),
            Self::Stacked(weights) => {
                let rows = weights.iter().map(|&id| graph[id].rows.next_multiple_of(ROW_TILE)).sum();
                (first.block_type, rows, first.columns)
            }
            Self::Interleaved(..) => (first.block_type, 2 * first.rows, first.columns),
            Self::Transposed(_) | Self::LoraUp { transposed: true, .. } => {
                (BlockType::F16, first.columns, first.rows)
            }
            Self::LoraUp { .. } => (BlockType::F16, first.rows, first.columns),
        };
        MatrixShape { block_type, groups: first.groups, rows, k_tiles: columns.div_ceil(K_TILE) }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MatrixId(usize);

#[derive(Clone)]
pub struct Matrix {
    pub contents: Contents,
    pub shape: MatrixShape,
    pub tiles: Pointer,
    /// A float for each row, which undoes the power of two that the row's scales were multiplied by, and
    /// applies its weight's own scale.
    pub inverse_scales: Pointer,
}

impl Matrix {
    /// The frozen weight that it is the transpose of, if it is one. Such a matrix has no resident memory: it
    /// lives in the arena, for as long as one GEMM needs it.
    pub fn frozen_source(&self, graph: &Graph) -> Option<WeightId> {
        match self.contents {
            Contents::Transposed(weight) if !graph.parameters.contains(&weight) => Some(weight),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub struct WeightLayout {
    pub matrices: Vec<Matrix>,
    /// Weights that are read as plain f32.
    pub floats: HashMap<WeightId, Pointer>,
    pub ropes: Vec<(Arc<Rope>, Pointer)>,
    /// The size of each [`Region::Streamed`].
    pub streamed: Vec<usize>,
    /// A new matrix with any of these is streamed.
    on_host: BTreeSet<WeightId>,
    cursor: Cursor,
}

impl Default for WeightLayout {
    fn default() -> Self {
        Self {
            matrices: Vec::new(),
            floats: HashMap::new(),
            ropes: Vec::new(),
            streamed: Vec::new(),
            on_host: BTreeSet::new(),
            cursor: Cursor::new(Region::Weights),
        }
    }
}

impl Index<MatrixId> for WeightLayout {
    type Output = Matrix;

    fn index(&self, id: MatrixId) -> &Matrix {
        &self.matrices[id.0]
    }
}

impl WeightLayout {
    pub fn bytes(&self) -> usize {
        self.cursor.bytes
    }

    /// Where each matrix or vector starts.
    pub fn starts(&self) -> &[usize] {
        &self.cursor.starts
    }

    /// A copy whose further matrices are streamed if they hold any weight that is `on_host`.
    pub fn streaming(&self, on_host: BTreeSet<WeightId>) -> Self {
        Self { on_host, ..self.clone() }
    }

    /// The matrix that holds this weight alone, as fusion makes one for a lookup or a frozen transpose.
    pub fn of_one(&self, weight: WeightId) -> &Matrix {
        &self[self.find(&Contents::Stacked(vec![weight])).expect("fusion has placed it")]
    }

    fn find(&self, contents: &Contents) -> Option<MatrixId> {
        self.matrices.iter().position(|matrix| matrix.contents == *contents).map(MatrixId)
    }

    /// Equal contents, such as a tied embedding and head, get the same matrix.
    pub fn add_matrix(&mut self, graph: &Graph, contents: Contents) -> MatrixId {
        if let Some(known) = self.find(&contents) {
            return known;
        }
        let is_streamed = contents.weights().iter().any(|weight| self.on_host.contains(weight));
        let (shape, nowhere) = (contents.shape(graph), self.cursor.take(0));
        let mut matrix = Matrix { contents, shape, tiles: nowhere, inverse_scales: nowhere };
        if matrix.frozen_source(graph).is_none() {
            let mut own = Cursor::new(Region::Streamed(self.streamed.len()));
            let cursor = if is_streamed { &mut own } else { &mut self.cursor };
            matrix.inverse_scales = cursor.take(4 * shape.groups * shape.row_tiles() * ROW_TILE);
            let columns = matrix.contents.mma_steps(graph) * MMA_STEP;
            matrix.tiles = cursor.take(shape.groups * shape.group_bytes() * columns / K_TILE);
            self.streamed.extend(is_streamed.then_some(own.bytes));
        }
        self.matrices.push(matrix);
        MatrixId(self.matrices.len() - 1)
    }

    pub fn add_floats(&mut self, graph: &Graph, weight: WeightId) {
        self.floats.entry(weight).or_insert_with(|| self.cursor.take(4 * graph[weight].len()));
    }

    pub fn add_rope(&mut self, rope: &Arc<Rope>) {
        rope.short.iter().for_each(|(_, short)| self.add_rope(short));
        if self.frequencies(rope).is_none() {
            self.ropes.push((rope.clone(), self.cursor.take(4 * rope.frequencies.len())));
        }
    }

    pub fn frequencies(&self, rope: &Rope) -> Option<Pointer> {
        let mut ropes = self.ropes.iter();
        ropes.find(|(known, _)| known.frequencies == rope.frequencies).map(|&(_, pointer)| pointer)
    }
}
