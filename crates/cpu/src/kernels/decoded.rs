//! Products of the block types that have no tiles: decoded where their file is mapped, with f32 activations.

use std::ops::Range;

use dacapo_gguf::BlockType;

use super::math::sum_lanes;
use super::product::{BATCH, Operands};
use crate::simd::{Simd, vectorized};
use crate::tile::TILE_ROWS;

/// Weights decoded at a time: whole blocks of any type.
const PIECE: usize = 1024;

pub fn multiply<S: Simd>(s: S, block_type: BlockType, operands: &Operands<'_>, items: Range<usize>) {
    let (mut lines, mut weights) = ([[0.0; TILE_ROWS]; BATCH], [0.0; PIECE]);
    for tile in items.flat_map(|item| operands.tiles_of(item)) {
        let lines = &mut lines[..operands.inputs.len()];
        lines.fill([0.0; TILE_ROWS]);
        for row in 0..TILE_ROWS.min(operands.row_count - tile * TILE_ROWS) {
            let pieces = operands.rows(tile * TILE_ROWS + row, 1).chunks(block_type.bytes_for(PIECE));
            for (piece, blocks) in pieces.enumerate() {
                let len = blocks.len() / block_type.block_bytes() * block_type.block_len();
                block_type.decode(blocks, &mut weights[..len]);
                for (line, input) in lines.iter_mut().zip(operands.inputs) {
                    line[row] += dot(s, &weights[..len], &input[piece * PIECE..][..len]);
                }
            }
        }
        lines.iter().enumerate().for_each(|(input, &line)| operands.store(input, tile, line));
    }
}

/// Of a multiple of 32 values.
fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    vectorized!(s, {
        let mut sums = [s.splat(0.0); 4];
        for (a, b) in a.as_chunks().0.as_chunks::<4>().0.iter().zip(b.as_chunks().0.as_chunks::<4>().0) {
            for i in 0..4 {
                sums[i] = s.mul_add(s.load(&a[i]), s.load(&b[i]), sums[i]);
            }
        }
        sum_lanes(s, s.add(s.add(sums[0], sums[1]), s.add(sums[2], sums[3])))
    })
}
