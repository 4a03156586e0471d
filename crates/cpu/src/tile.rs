//! The resident layout of a quantized matrix: tiles of 16 rows, interleaved so that each lane owns a row.
//!
//! A block is some 16-bit fields and some 32-bit ones. A tile's block holds each field
//! for all 16 rows side by side, the 16-bit fields first. No bit is added or lost, products need no
//! horizontal sums, and one layout serves any number of tokens.

use dacapo_gguf::BlockType;

pub const TILE_ROWS: usize = 16;

/// Where the fields of a quantized type's block are. Each kind is all in one run.
#[derive(Clone, Copy)]
pub struct Fields {
    block_type: BlockType,
    bytes: usize,
    pub halves: usize,
    first_half: usize,
    first_word: usize,
}

impl Fields {
    pub const fn of(block_type: BlockType) -> Self {
        use BlockType::*;
        let (halves, first_half, first_word) = match block_type {
            Q8_0 | Q4_0 | Q5_0 => (1, 0, 2),
            Q4_1 | Q5_1 | Q4K | Q5K => (2, 0, 4),
            Q6K => (1, 208, 0),
            F32 | F16 | BF16 => panic!("floats have no tiles"),
        };
        Self { block_type, bytes: block_type.block_bytes(), halves, first_half, first_word }
    }
}

/// Swaps of bit groups, as (distance, mask), that move bit `4 * i + j` to bit `8 * j + i`.
const FIFTH_BIT_SWAPS: [(u32, u32); 4] = [(3, 0x0a0a_0a0a), (6, 0x00cc_00cc), (12, 0xf0f0), (8, 0xff00)];

/// Rewrites a block's `index`th 32-bit field as the kernels want it, or back. Q8_0's levels become
/// unsigned, and each fifth bit of Q5_0 and Q5_1 moves to the byte where its nibble is.
#[inline(always)]
fn recode(block_type: BlockType, index: usize, word: u32, back: bool) -> u32 {
    let swap = |word: u32, &(distance, mask): &(u32, u32)| {
        let difference = (word ^ word >> distance) & mask;
        word ^ difference ^ difference << distance
    };
    match block_type {
        BlockType::Q8_0 => word ^ 0x8080_8080,
        BlockType::Q5_0 | BlockType::Q5_1 if index == 0 && back => FIFTH_BIT_SWAPS.iter().rfold(word, swap),
        BlockType::Q5_0 | BlockType::Q5_1 if index == 0 => FIFTH_BIT_SWAPS.iter().fold(word, swap),
        _ => word,
    }
}

/// Interleaves up to 16 `rows`, given end to end, into a zeroed `tile`.
pub fn interleave(block_type: BlockType, rows: &[u8], tile: &mut [u8]) {
    // With the type a constant, the loops over its fields unroll.
    macro_rules! specialised {
        ($($type:ident)*) => {
            match block_type {
                $(BlockType::$type => interleave_as(const { Fields::of(BlockType::$type) }, rows, tile),)*
                _ => unreachable!("floats have no tiles"),
            }
        };
    }
    specialised!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4K Q5K Q6K)
}

#[inline(always)]
fn interleave_as(fields: Fields, rows: &[u8], tile: &mut [u8]) {
    let Fields { block_type, bytes, .. } = fields;
    for (row, blocks) in rows.chunks_exact(tile.len() / TILE_ROWS).take(TILE_ROWS).enumerate() {
        for (block, out) in blocks.chunks_exact(bytes).zip(tile.chunks_exact_mut(bytes * TILE_ROWS)) {
            let (halves, words) = out.split_at_mut(fields.halves * 2 * TILE_ROWS);
            let (halves, words) = (halves.as_chunks_mut::<2>().0, words.as_chunks_mut::<4>().0);
            for index in 0..fields.halves {
                halves[index * TILE_ROWS + row] = block[fields.first_half..].as_chunks().0[index];
            }
            for index in 0..words.len() / TILE_ROWS {
                let word = u32::from_le_bytes(block[fields.first_word..].as_chunks().0[index]);
                words[index * TILE_ROWS + row] = recode(block_type, index, word, false).to_le_bytes();
            }
        }
    }
}

/// The values of one row of a tile.
pub fn decode_row(block_type: BlockType, tile: &[u8], row: usize, out: &mut [f32]) {
    const BATCH: usize = 256;
    let (fields, bytes) = (Fields::of(block_type), block_type.block_bytes());
    let mut restored = [0; BlockType::Q8_0.bytes_for(BATCH)];
    for (blocks, out) in tile.chunks(block_type.bytes_for(BATCH) * TILE_ROWS).zip(out.chunks_mut(BATCH)) {
        let restored = &mut restored[..blocks.len() / TILE_ROWS];
        for (block, out) in blocks.chunks_exact(bytes * TILE_ROWS).zip(restored.chunks_exact_mut(bytes)) {
            let (halves, words) = block.split_at(fields.halves * 2 * TILE_ROWS);
            let (halves, words) = (halves.as_chunks::<2>().0, words.as_chunks::<4>().0);
            for index in 0..fields.halves {
                out[fields.first_half..].as_chunks_mut().0[index] = halves[index * TILE_ROWS + row];
            }
            for index in 0..words.len() / TILE_ROWS {
                let word =
                    recode(block_type, index, u32::from_le_bytes(words[index * TILE_ROWS + row]), true);
                out[fields.first_word..].as_chunks_mut().0[index] = word.to_le_bytes();
            }
        }
        block_type.decode(restored, out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interleaving_loses_nothing() {
        let (rows, columns) = (13, 768);
        let values: Vec<f32> = (0..rows * columns).map(|i| (i as f32 * 0.77).sin()).collect();
        for block_type in BlockType::ALL.into_iter().filter(|block_type| block_type.block_len() > 1) {
            let row_bytes = block_type.bytes_for(columns);
            let (mut stored, mut tile) = (vec![0; rows * row_bytes], vec![0; TILE_ROWS * row_bytes]);
            block_type.encode(&values, &mut stored);
            interleave(block_type, &stored, &mut tile);
            for (row, stored) in stored.chunks(row_bytes).enumerate() {
                let (mut got, mut want) = (vec![0.0; columns], vec![0.0; columns]);
                decode_row(block_type, &tile, row, &mut got);
                block_type.decode(stored, &mut want);
                assert_eq!(got, want, "{block_type}");
            }
        }
    }
}
