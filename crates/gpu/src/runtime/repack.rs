//! Brings a model's weights from the file into the resident layout, a bounded piece at a time.

use dacapo_graph::{Graph, Result, Weight};

use crate::driver::{Allocation, Call, Card, Queue};
use crate::plan::fusion::Fused;
use crate::plan::launch::{Launch, Place};
use crate::plan::weights::{Contents, Matrix, ROW_TILE};

/// The most rows of the file that wait on the device at once.
const PIECE_BYTES: usize = 32 << 20;
const THREADS: usize = 256;

/// Some strips of a matrix: the file's bytes, and the launch that packs them once they are staged end to end.
pub struct Piece<'a> {
    sources: Vec<&'a [u8]>,
    pub launch: Launch,
}

pub fn upload(card: &Card, fused: &Fused) -> Result<Allocation> {
    let (graph, layout) = (&fused.graph, &fused.weights);
    let weights = card.allocate(layout.bytes())?;
    let resident = layout.matrices.iter().filter(|matrix| matrix.tiles.place == Place::Weights);
    let pieces: Vec<_> = resident.flat_map(|matrix| pieces(graph, matrix)).collect();
    let mut queue = card.driver.queue()?;

    for (&id, pointer) in &layout.floats {
        queue.upload(weights.address + pointer.offset as u64, bytemuck::cast_slice(&graph[id].to_f32()))?;
    }
    for (rope, pointer) in &layout.ropes {
        queue.upload(weights.address + pointer.offset as u64, bytemuck::cast_slice(&rope.frequencies))?;
    }
    pack(card, &mut *queue, &pieces, weights.address)?;
    Ok(weights)
}

/// Packs the pieces into the allocation at `address`, and waits for that.
pub fn pack(card: &Card, queue: &mut dyn Queue, pieces: &[Piece<'_>], address: u64) -> Result<()> {
    let staged = |piece: &Piece<'_>| piece.sources.iter().map(|source| source.len()).sum::<usize>();
    let staging = card.allocate(pieces.iter().map(staged).max().unwrap_or(0))?;
    let functions = card.functions(pieces.iter().map(|piece| &piece.launch.kernel))?;
    for (piece, function) in pieces.iter().zip(functions) {
        let mut to = staging.address;
        for source in &piece.sources {
            queue.upload(to, source)?;
            to += source.len() as u64;
        }
        let base = |place| if place == Place::Staging { staging.address } else { address };
        queue.launch(&[Call::bind(&piece.launch, function, base, 0)])?;
    }
    queue.finish()
}

pub fn pieces<'a>(graph: &'a Graph, matrix: &Matrix) -> Vec<Piece<'a>> {
    let sources: Vec<Vec<&Weight>> = match &matrix.contents {
        Contents::Stacked(weights) => weights.iter().map(|&id| vec![&graph[id]]).collect(),
        &Contents::Interleaved(even, odd) => vec![vec![&graph[even], &graph[odd]]],
        Contents::Transposed(_) => Vec::new(),
    };
    let mut pieces = Vec::new();
    let mut strip = 0;
    for group in 0..matrix.groups {
        for weights in &sources {
            let (rows, row_bytes) = (weights[0].rows, weights[0].row_bytes());
            let most_rows = (PIECE_BYTES / weights.len() / row_bytes).max(1).next_multiple_of(ROW_TILE);
            for first in (0..rows).step_by(most_rows) {
                let count = most_rows.min(rows - first);
                let data =
                    |weight: &&'a Weight| &weight.group_data(group)[first * row_bytes..][..count * row_bytes];
                let launch = repack(matrix, strip, count, row_bytes);
                strip += launch.grid[0];
                pieces.push(Piece { sources: weights.iter().map(data).collect(), launch });
            }
        }
    }
    pieces
}

/// `rows` counts those of each source.
fn repack(matrix: &Matrix, first_strip: usize, rows: usize, row_bytes: usize) -> Launch {
    let (odd_at, pair_bytes, even_rows, odd_rows) = match matrix.contents {
        Contents::Interleaved(..) => (rows * row_bytes, row_bytes, rows, rows),
        _ => (row_bytes, 2 * row_bytes, rows.div_ceil(2), rows / 2),
    };
    Launch::new("repack", THREADS)
        .alias("Format", matrix.format())
        .sizes(matrix.block_type.to_string())
        .grid([even_rows.div_ceil(ROW_TILE / 2), 1, 1])
        .shared(4 * ROW_TILE * THREADS / 32)
        .pointer("const u8* even", Place::Staging.at(0))
        .pointer("const u8* odd", Place::Staging.at(odd_at))
        .argument("pair_bytes", pair_bytes)
        .argument("row_bytes", row_bytes)
        .argument("even_rows", even_rows)
        .argument("odd_rows", odd_rows)
        .argument("k_tiles", matrix.chunks)
        .pointer("u8* tiles", matrix.tiles.plus(first_strip * matrix.row_tile_bytes()))
        .pointer("float* inverse_scales", matrix.inverse_scales.plus(4 * ROW_TILE * first_strip))
}
