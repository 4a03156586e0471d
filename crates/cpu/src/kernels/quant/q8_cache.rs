//! The Q8_0 KV cache: quantizes one head's keys or values into a page, and dequantizes a page to f16.
//!
//! Each block of 32 dimensions has a line with the scales of the 16 positions, and then its quants:
//! `[dimension][position]` for keys and `[position][dimension]` for values, as in their f16 tiles.

use bytemuck::cast_slice;
use dacapo_gguf::BlockType;
use dacapo_graph::PAGE_TOKENS;

use crate::layout::tile::TILE_ROWS;
use crate::simd::{Line, Wide, vectorized};
use crate::sys::region::Region;

const BLOCK: usize = BlockType::Q8_0.block_len();
const BLOCK_BYTES: usize = BlockType::Q8_0.block_bytes();
const BLOCK_LINES: usize = PAGE_TOKENS * BLOCK_BYTES / size_of::<Line>();

#[derive(Clone, Copy)]
pub enum KeysOrValues {
    Keys,
    Values,
}

/// Writes `head` as position `slot` of the keys or values that start at line `first`.
///
/// # Safety
/// Nothing else may read or write that position meanwhile.
pub unsafe fn append(caches: &Region, first: usize, kind: KeysOrValues, slot: usize, head: &[f32]) {
    for (index, values) in head.chunks_exact(BLOCK).enumerate() {
        let mut block = [0; BLOCK_BYTES];
        BlockType::Q8_0.encode(values, &mut block);
        let [low, high, quants @ ..] = block;
        let line = first + index * BLOCK_LINES;
        // SAFETY: all of these places belong to the caller's position.
        unsafe {
            caches.get_mut(line * PAGE_TOKENS + slot, 1)[0] = u16::from_le_bytes([low, high]);
            match kind {
                KeysOrValues::Keys => {
                    for (dimension, quant) in quants.into_iter().enumerate() {
                        let at = (line + 1) * size_of::<Line>() + dimension * PAGE_TOKENS + slot;
                        caches.get_mut(at, 1)[0] = quant;
                    }
                }
                KeysOrValues::Values => caches.get_mut(line + 1 + slot, 1)[0] = quants,
            }
        }
    }
}

/// Dequantizes a page's keys or values to f16 tiles.
pub fn widen<S: Wide>(s: S, kind: KeysOrValues, stored: &[Line], tiles: &mut [Line]) {
    vectorized!(s, {
        let blocks = stored.as_chunks::<BLOCK_LINES>().0;
        for (block, tiles) in blocks.iter().zip(tiles.as_chunks_mut::<BLOCK>().0) {
            let scales = s.widen_f16(block[0]);
            let quants: &[[i8; TILE_ROWS]] = cast_slice(&block[1..]);
            match kind {
                KeysOrValues::Keys => {
                    for (line, quants) in tiles.iter_mut().zip(quants) {
                        *line = scaled(s, quants, scales);
                    }
                }
                KeysOrValues::Values => {
                    for (position, scale) in s.lanes(scales).into_iter().enumerate() {
                        for tile in 0..2 {
                            tiles[tile * PAGE_TOKENS + position] =
                                scaled(s, &quants[2 * position + tile], s.splat(scale));
                        }
                    }
                }
            }
        }
    });
}

#[inline(always)]
fn scaled<S: Wide>(s: S, quants: &[i8; TILE_ROWS], scales: S::Floats) -> Line {
    let mut values = [0.0; TILE_ROWS];
    for (value, &quant) in values.iter_mut().zip(quants) {
        *value = quant.into();
    }
    s.round_to_f16(s.mul(s.load(&values), scales))
}
