//! From a file's rows to a [tile](crate::tile), and from a tile back to a row's values.

use bytemuck::must_cast;
use dacapo_gguf::BlockType;

use super::formats::{Block, Format, OFFSET_PAIRS, with_format};
use super::unpack::{Packed, Source};
use crate::simd::{LANES, Simd, vectorized};
use crate::tile::{GROUP, STEPS, TILE_ROWS, pack_levels};

/// In bytes.
const LARGEST_BLOCK: usize = BlockType::Q6K.block_bytes();

/// Rows that are missing from the 16 become zeros.
pub fn repack<S: Simd>(s: S, block_type: BlockType, rows: &[u8], tile: &mut [u8]) {
    with_format!(block_type, F => repack_as::<S, F>(s, rows, tile), _ => unreachable!("floats have no tiles"))
}

fn repack_as<S: Simd, F: Format>(s: S, rows: &[u8], tile: &mut [u8]) {
    let row_bytes = tile.len() / TILE_ROWS;
    let units = F::UNITS * 2 * TILE_ROWS;
    let mut stored = [0; LARGEST_BLOCK * TILE_ROWS];
    vectorized!(s, {
        let stored = &mut stored[..F::BYTES * TILE_ROWS];
        for (index, out) in tile.chunks_exact_mut(F::BYTES * TILE_ROWS).enumerate() {
            for (row, blocks) in rows.chunks_exact(row_bytes).take(TILE_ROWS).enumerate() {
                interleave::<F>(&blocks[index * F::BYTES..][..F::BYTES], row, stored);
            }
            out[..units].copy_from_slice(&stored[..units]);
            let (scales, levels) =
                out[units..].as_chunks_mut::<32>().0.as_chunks_mut::<2>().0.split_at_mut(F::SCALE_WORDS);
            for side in 0..2 {
                let block = Block::new::<F>(s, stored, side);
                for (word, scales) in scales.iter_mut().enumerate() {
                    scales[side] =
                        must_cast(block.word(word + if F::LEVELS_FIRST { levels.len() } else { 0 }));
                }
                for (group, levels) in levels.chunks_exact_mut(F::BITS).enumerate() {
                    let mut steps = [s.splat_word(0); STEPS];
                    for (step, levels) in steps.iter_mut().enumerate() {
                        *levels = F::stored_levels(block, group, step);
                    }
                    pack_levels(s, F::BITS, &mut steps);
                    for (levels, packed) in levels.iter_mut().zip(steps) {
                        levels[side] = must_cast(packed);
                    }
                }
            }
        }
    });
}

/// Puts each field of one row's block beside those of the other rows.
#[inline(always)]
fn interleave<F: Format>(block: &[u8], row: usize, out: &mut [u8]) {
    let (front, back) = block.split_at(if F::LEVELS_FIRST { F::BYTES - 2 * F::UNITS } else { 2 * F::UNITS });
    let (units, words) = if F::LEVELS_FIRST { (back, front) } else { (front, back) };
    let (out_units, out_words) = out.split_at_mut(F::UNITS * 2 * TILE_ROWS);
    scatter::<2>(units, row, out_units);
    scatter::<4>(words, row, out_words);
}

#[inline(always)]
fn scatter<const BYTES: usize>(fields: &[u8], row: usize, out: &mut [u8]) {
    let out = out.as_chunks_mut::<BYTES>().0.as_chunks_mut::<TILE_ROWS>().0;
    for (field, out) in fields.as_chunks().0.iter().zip(out) {
        out[row] = *field;
    }
}

/// The values of one row of a tile.
pub fn decode_row<S: Simd>(s: S, block_type: BlockType, tile: &[u8], row: usize, out: &mut [f32]) {
    with_format!(block_type, F => decode_as::<S, F>(s, tile, row, out), _ => unreachable!("floats have no tiles"))
}

fn decode_as<S: Simd, F: Format>(s: S, tile: &[u8], row: usize, out: &mut [f32]) {
    let (side, lane) = (row / LANES % 2, row % LANES);
    let pair = |words: S::Words| must_cast::<_, [[i16; 2]; LANES]>(words)[lane].map(f32::from);
    vectorized!(s, {
        for (bytes, out) in
            tile.chunks_exact(F::BYTES * TILE_ROWS).zip(out.chunks_exact_mut(F::GROUPS * GROUP))
        {
            let block = Packed::<S, F>::new(s, bytes);
            let unit = s.lanes(block.unit(0, side))[lane];
            let mut offsets = [if F::OFFSET { s.lanes(block.unit(1, side))[lane] } else { 0.0 }; 8];
            if F::OFFSET && F::GROUPS > 1 {
                for (index, groups) in OFFSET_PAIRS.into_iter().enumerate() {
                    for (group, taken) in groups.into_iter().zip(pair(block.offsets(index, side))) {
                        offsets[group] *= -taken;
                    }
                }
            }
            for (index, out) in out.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                let (group, step) = (index / STEPS, index % STEPS);
                let scale = unit * pair(block.scale(group, step / F::RUN, side))[0];
                let levels = must_cast::<_, [[u8; 4]; LANES]>(block.levels(group, step, side))[lane];
                *out = levels.map(|level| scale * (f32::from(level) - f32::from(F::CENTRE)) + offsets[group]);
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Portable;

    #[test]
    fn repacking_loses_nothing() {
        let (rows, columns) = (13, 768);
        let values: Vec<f32> = (0..rows * columns).map(|i| (i as f32 * 0.77).sin()).collect();
        for block_type in
            BlockType::ALL.into_iter().filter(|&block_type| crate::kernels::has_tiles(block_type))
        {
            let row_bytes = block_type.bytes_for(columns);
            let (mut stored, mut tile) = (vec![0; rows * row_bytes], vec![0; TILE_ROWS * row_bytes]);
            block_type.encode(&values, &mut stored);
            repack(Portable, block_type, &stored, &mut tile);
            for (row, stored) in stored.chunks(row_bytes).enumerate() {
                let (mut got, mut want) = (vec![0.0; columns], vec![0.0; columns]);
                decode_row(Portable, block_type, &tile, row, &mut got);
                block_type.decode(stored, &mut want);
                assert_eq!(got, want, "{block_type}");
            }
        }
    }
}
