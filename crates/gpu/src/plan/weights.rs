//! Where each weight lies in the one allocation that holds them all. `formats/layout.cuh` has the layout of a matrix.

use std::collections::{BTreeSet, HashMap};
use std::ops::Index;
use std::sync::Arc;

use dacapo_gguf::BlockType;
use dacapo_graph::{Graph, Rope, WeightId};

use crate::plan::fusion::K_TILE;
use crate::plan::launch::{Place, Pointer};
use crate::plan::memory::Cursor;

/// Rows in a strip.
pub const ROW_TILE: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contents {
    /// One after the other, each starting a new strip.
    Stacked(Vec<WeightId>),
    /// A row of the first, then the same row of the second.
    Interleaved(WeightId, WeightId),
    /// In F16, which each training step writes anew.
    Transposed(WeightId),
}

impl Contents {
    pub fn weights(&self) -> Vec<WeightId> {
        match self {
            Self::Stacked(weights) => weights.clone(),
            &Self::Interleaved(even, odd) => vec![even, odd],
            &Self::Transposed(weight) => vec![weight],
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MatrixId(usize);

#[derive(Clone)]
pub struct Matrix {
    pub contents: Contents,
    pub block_type: BlockType,
    pub groups: usize,
    pub rows: usize,
    pub chunks: usize,
    pub tiles: Pointer,
    pub inverse_scales: Pointer,
}

impl Matrix {
    pub fn row_tiles(&self) -> usize {
        self.rows.div_ceil(ROW_TILE)
    }

    /// Otherwise it lives in the arena, for as long as one product needs it.
    pub fn is_resident(&self, graph: &Graph) -> bool {
        !matches!(self.contents, Contents::Transposed(weight) if !graph.parameters.contains(&weight))
    }

    /// The type in `formats/` that packs and unpacks it.
    pub fn format(&self) -> String {
        format!("{:?}", self.block_type)
    }

    /// The chunks that are packed together.
    pub fn tile_chunks(&self) -> usize {
        self.block_type.block_len().div_ceil(K_TILE)
    }

    pub fn k_tile_bytes(&self) -> usize {
        let resident = if self.block_type == BlockType::F32 { BlockType::F16 } else { self.block_type };
        resident.bytes_for(ROW_TILE * K_TILE)
    }

    pub fn row_tile_bytes(&self) -> usize {
        self.chunks * self.k_tile_bytes()
    }

    pub fn group_bytes(&self) -> usize {
        self.row_tiles() * self.row_tile_bytes()
    }
}

#[derive(Clone)]
pub struct WeightLayout {
    pub matrices: Vec<Matrix>,
    /// Weights that are read as plain f32.
    pub floats: HashMap<WeightId, Pointer>,
    pub ropes: Vec<(Arc<Rope>, Pointer)>,
    /// The size of each [`Place::Streamed`].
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
            cursor: Cursor::new(Place::Weights),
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

    /// The same, to be extended by matrices that are streamed if they hold any weight `on_host`.
    pub fn streaming(&self, on_host: BTreeSet<WeightId>) -> Self {
        Self { on_host, ..self.clone() }
    }

    /// Equal contents, such as a tied embedding and head, get the same matrix.
    pub fn matrix(&mut self, graph: &Graph, contents: Contents) -> MatrixId {
        if let Some(known) = self.matrices.iter().position(|matrix| matrix.contents == contents) {
            return MatrixId(known);
        }
        let (first, rows) = match &contents {
            Contents::Stacked(weights) if weights.len() == 1 => (weights[0], graph[weights[0]].rows),
            Contents::Stacked(weights) => {
                (weights[0], weights.iter().map(|&id| graph[id].rows.next_multiple_of(ROW_TILE)).sum())
            }
            &Contents::Interleaved(first, _) => (first, 2 * graph[first].rows),
            &Contents::Transposed(weight) => (weight, graph[weight].columns),
        };
        let (block_type, columns) = match contents {
            Contents::Transposed(_) => (BlockType::F16, graph[first].rows),
            _ => (graph[first].block_type, graph[first].columns),
        };
        let (groups, chunks, nowhere) = (graph[first].groups, columns.div_ceil(K_TILE), self.cursor.take(0));
        let is_streamed = contents.weights().iter().any(|weight| self.on_host.contains(weight));
        let mut matrix =
            Matrix { contents, block_type, groups, rows, chunks, tiles: nowhere, inverse_scales: nowhere };
        if matrix.is_resident(graph) {
            let mut own = Cursor::new(Place::Streamed(self.streamed.len()));
            let cursor = if is_streamed { &mut own } else { &mut self.cursor };
            matrix.inverse_scales = cursor.take(4 * groups * rows.next_multiple_of(ROW_TILE));
            matrix.tiles = cursor.take(groups * matrix.group_bytes());
            self.streamed.extend(is_streamed.then_some(own.bytes));
        }
        self.matrices.push(matrix);
        MatrixId(self.matrices.len() - 1)
    }

    pub fn add_floats(&mut self, graph: &Graph, weight: WeightId) {
        self.floats.entry(weight).or_insert_with(|| self.cursor.take(4 * graph[weight].len()));
    }

    pub fn add_rope(&mut self, rope: &Arc<Rope>) {
        if self.frequencies(rope).is_none() {
            self.ropes.push((rope.clone(), self.cursor.take(4 * rope.frequencies.len())));
        }
    }

    pub fn frequencies(&self, rope: &Rope) -> Option<Pointer> {
        self.ropes
            .iter()
            .find(|(known, _)| known.frequencies == rope.frequencies)
            .map(|&(_, pointer)| pointer)
    }
}
