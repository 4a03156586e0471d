//! A model's weights in memory: quantized matrices as tiles, small weights as f32.
//!
//! Float matrices, and tables that are only looked up, stay in their file's mapping.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use dacapo_gguf::BlockType;
use dacapo_graph::{Graph, Op, Result, Weight, WeightId};

use super::tile::TILE_ROWS;
use crate::sys::host;
use crate::sys::pool::Pool;
use crate::sys::region::{CACHE_LINE, Region, out_of_memory};

/// A thread lets go of a file's pages after copying this much, so no weight is ever resident twice.
const PIECE_BYTES: usize = 2 << 20;

/// The kernel that makes a tile from up to 16 rows as a file stores them.
pub type Repack<'a> = &'a (dyn Fn(BlockType, &[u8], &mut [u8]) + Sync);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    Tiles,
    Floats,
    /// As f32, column after column.
    Transposed,
}

/// The byte at which each form of each weight starts.
pub struct Layout {
    starts: BTreeMap<(WeightId, Form), usize>,
    pub bytes: usize,
    /// Of the matrices that are read in place.
    pub mapped_bytes: usize,
}

impl Layout {
    pub fn of(graph: &Graph) -> Self {
        let (mut starts, mut bytes) = (BTreeMap::new(), 0);
        let mut mapped = BTreeSet::new();
        for node in &graph.nodes {
            let (id, form) = match node.op {
                Op::MatMul(id) | Op::ExpertMatMul(id) if graph[id].block_type.block_len() == 1 => {
                    mapped.insert(id);
                    continue;
                }
                Op::MatMul(id) | Op::ExpertMatMul(id) => (id, Form::Tiles),
                Op::Constant(id) => (id, Form::Floats),
                Op::Convolution { taps, .. } => (taps, Form::Transposed),
                _ => continue,
            };
            starts.entry((id, form)).or_insert_with(|| {
                let (weight, start) = (&graph[id], bytes);
                bytes += match form {
                    Form::Tiles => weight.groups * tiles(weight) * tile_bytes(weight),
                    Form::Floats | Form::Transposed => weight.len() * size_of::<f32>(),
                }
                .next_multiple_of(CACHE_LINE);
                start
            });
        }
        Self { starts, bytes, mapped_bytes: mapped.into_iter().map(|id| graph[id].bytes()).sum() }
    }

    /// Counted in f32 values.
    pub fn float_start(&self, id: WeightId, form: Form) -> usize {
        self.starts[&(id, form)] / size_of::<f32>()
    }
}

/// The tiles of one group.
pub fn tiles(weight: &Weight) -> usize {
    weight.rows.div_ceil(TILE_ROWS)
}

pub fn tile_bytes(weight: &Weight) -> usize {
    TILE_ROWS * weight.row_bytes()
}

pub struct Weights {
    pub layout: Layout,
    /// Written only while loading.
    pub region: Region,
}

impl Weights {
    pub fn load(graph: &Graph, repack: Repack<'_>, pool: &Pool) -> Result<Self> {
        let layout = Layout::of(graph);
        if host::free_memory().is_some_and(|free| layout.bytes as u64 > free) {
            return Err(out_of_memory(layout.bytes));
        }
        let region = Region::new(layout.bytes)?;
        let mut pieces = Vec::new();
        for (&(id, form), &start) in &layout.starts {
            let weight = &graph[id];
            if form == Form::Tiles {
                pieces.extend(Piece::cut(weight, start));
                continue;
            }
            // SAFETY: no other thread knows the region yet.
            let out = unsafe { region.get_mut(layout.float_start(id, form), weight.len()) };
            let (values, rows) = (weight.to_f32(), weight.groups * weight.rows);
            for (i, out) in out.iter_mut().enumerate() {
                *out = values[if form == Form::Floats { i } else { i % rows * weight.columns + i / rows }];
            }
        }
        pool.run(pieces.len(), &|range, _| {
            pieces[range].iter().for_each(|piece| piece.repack(repack, &region))
        });
        // Reading a page also maps its neighbours, some of which had been let go already.
        for weight in layout.starts.keys().map(|&(id, _)| &graph[id]) {
            (0..weight.groups).for_each(|group| weight.release(group, 0..weight.rows));
        }
        Ok(Self { layout, region })
    }

    /// The tiles of one group of a weight, if it has any.
    pub fn tiles(&self, graph: &Graph, id: WeightId, group: usize) -> Option<&[u8]> {
        let start = self.layout.starts.get(&(id, Form::Tiles))?;
        let bytes = tiles(&graph[id]) * tile_bytes(&graph[id]);
        // SAFETY: nothing writes weights once they are loaded.
        Some(unsafe { self.region.get(start + group * bytes, bytes) })
    }
}

/// Some whole tiles of one group of a matrix.
struct Piece<'a> {
    weight: &'a Weight,
    group: usize,
    rows: Range<usize>,
    start: usize,
}

impl<'a> Piece<'a> {
    fn cut(weight: &'a Weight, start: usize) -> impl Iterator<Item = Self> {
        let step = PIECE_BYTES.div_ceil(tile_bytes(weight)) * TILE_ROWS;
        (0..weight.groups).flat_map(move |group| {
            (0..weight.rows).step_by(step).map(move |row| Self {
                weight,
                group,
                rows: row..weight.rows.min(row + step),
                start: start + (group * tiles(weight) + row / TILE_ROWS) * tile_bytes(weight),
            })
        })
    }

    fn repack(&self, repack: Repack<'_>, region: &Region) {
        let Self { weight, group, ref rows, start } = *self;
        let stored =
            &weight.group_data(group)[rows.start * weight.row_bytes()..rows.end * weight.row_bytes()];
        let bytes = tile_bytes(weight);
        // SAFETY: pieces do not overlap, and each is given to one thread.
        let tiles = unsafe { region.get_mut(start, stored.len().next_multiple_of(bytes)) };
        for (rows, tile) in stored.chunks(bytes).zip(tiles.chunks_exact_mut(bytes)) {
            repack(weight.block_type, rows, tile);
        }
        weight.release(group, rows.clone());
    }
}
