//! K-quants: blocks of 256, with a scale for every 16 or 32.

use dacapo_gguf::BlockType;

use super::{Block, Format};
use crate::layout::tile::STEPS;
use crate::simd::Wide;

/// Q4_K and Q5_K.
#[derive(Clone, Copy)]
pub struct Q4KQ5K<const BITS: usize>;

impl<const BITS: usize> Q4KQ5K<BITS> {
    /// The 6-bit scales (`field` 0) or offsets (1) of the first or last four groups, a byte for each.
    #[inline(always)]
    fn six_bits<S: Wide>(block: Block<'_, S>, field: usize, last_four: bool) -> S::Words {
        if last_four {
            block.s.xor(block.bits(2, 4 * field, 4, 0), block.bits(field, 6, 2, 4))
        } else {
            block.bits(field, 0, 6, 0)
        }
    }
}

impl<const BITS: usize> Format for Q4KQ5K<BITS> {
    type SharedWith = Self;
    const TYPE: BlockType = if BITS == 4 { BlockType::Q4K } else { BlockType::Q5K };
    const BITS: usize = BITS;
    const I16_RUN: usize = if BITS == 4 { 8 } else { 4 };
    const OFFSET: bool = true;

    #[inline(always)]
    fn stored_levels<S: Wide>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let nibbles = block.bits(3 + (BITS - 4 + group / 2) * STEPS + step, group % 2 * 4, 4, 0);
        if BITS == 4 { nibbles } else { block.s.xor(nibbles, block.bits(3 + step, group, 1, 4)) }
    }

    #[inline(always)]
    fn scale<S: Wide>(block: Block<'_, S>, group: usize, _step: usize) -> (S::Words, usize) {
        (Self::six_bits(block, 0, group >= 4), group % 4)
    }

    #[inline(always)]
    fn offsets<S: Wide>(block: Block<'_, S>, pair: usize) -> S::Words {
        let s = block.s;
        s.and(s.shift_right(Self::six_bits(block, 1, pair >= 2), pair % 2 * 8), s.splat_word(0x00ff_00ff))
    }
}

/// Q6_K.
#[derive(Clone, Copy)]
pub struct Q6K;

impl Format for Q6K {
    type SharedWith = Self;
    const TYPE: BlockType = BlockType::Q6K;
    const BITS: usize = 6;
    const STEPS_PER_SCALE: usize = 4;
    const ZERO_POINT: u8 = 32;
    const LEVELS_FIRST: bool = true;
    const HEAD_LAST: bool = true;

    #[inline(always)]
    fn stored_levels<S: Wide>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let (half, group) = (group / 4, group % 4);
        let nibbles = block.bits((2 * half + group % 2) * STEPS + step, group / 2 * 4, 4, 0);
        block.s.xor(nibbles, block.bits((4 + half) * STEPS + step, 2 * group, 2, 4))
    }

    #[inline(always)]
    fn scale<S: Wide>(block: Block<'_, S>, group: usize, step: usize) -> (S::Words, usize) {
        (block.word(group / 2), group % 2 * 2 + step / Self::STEPS_PER_SCALE)
    }
}

/// The bit pairs of Q2_K or Q3_K, which start at word `first`.
#[inline(always)]
fn bit_pairs<S: Wide>(block: Block<'_, S>, first: usize, group: usize, step: usize) -> S::Words {
    block.bits(first + group / 4 * STEPS + step, group % 4 * 2, 2, 0)
}

/// Q2_K.
#[derive(Clone, Copy)]
pub struct Q2K;

impl Format for Q2K {
    type SharedWith = Self;
    const TYPE: BlockType = BlockType::Q2K;
    const BITS: usize = 2;
    const STEPS_PER_SCALE: usize = 4;
    const OFFSET: bool = true;
    const HEAD_LAST: bool = true;

    #[inline(always)]
    fn stored_levels<S: Wide>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        bit_pairs(block, Self::SCALE_WORDS, group, step)
    }

    #[inline(always)]
    fn scale<S: Wide>(block: Block<'_, S>, group: usize, step: usize) -> (S::Words, usize) {
        (block.bits(group / 2, 0, 4, 0), group % 2 * 2 + step / Self::STEPS_PER_SCALE)
    }

    #[inline(always)]
    fn offsets<S: Wide>(block: Block<'_, S>, pair: usize) -> S::Words {
        let s = block.s;
        s.and(s.shift_right(block.word(pair / 2), 4 + pair % 2 * 8), s.splat_word(0x000f_000f))
    }
}

/// Q3_K.
#[derive(Clone, Copy)]
pub struct Q3K;

impl Format for Q3K {
    type SharedWith = Q6K;
    const TYPE: BlockType = BlockType::Q3K;
    const BITS: usize = 3;
    const STEPS_PER_SCALE: usize = 4;
    const ZERO_POINT: u8 = 4;
    const LEVELS_FIRST: bool = true;
    const HEAD_LAST: bool = true;

    #[inline(always)]
    fn stored_levels<S: Wide>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        block.s.xor(bit_pairs(block, STEPS, group, step), block.bits(step, group, 1, 2))
    }

    #[inline(always)]
    fn scale<S: Wide>(block: Block<'_, S>, group: usize, step: usize) -> (S::Words, usize) {
        let (s, four) = (block.s, group / 2);
        let stored = s.xor(block.bits(four % 2, four / 2 * 4, 4, 0), block.bits(2, 2 * four, 2, 4));
        // Takes 32 off each byte, with no carry between them.
        let scales = s.xor(s.add_words(stored, s.splat_byte(128 - 32)), s.splat_byte(128));
        (scales, group % 2 * 2 + step / Self::STEPS_PER_SCALE)
    }
}
