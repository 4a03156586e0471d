//! Q8_0, Q4_0, Q4_1, Q5_0 and Q5_1: blocks of 32 evenly spaced levels.

use dacapo_gguf::BlockType;

use super::{Block, Format};
use crate::simd::Wide;

/// Q8_0. Its products fit in 16 bits only if the activations' scale is chosen for that.
#[derive(Clone, Copy)]
pub struct Q8_0;

impl Format for Q8_0 {
    type SharedWith = Self;
    const TYPE: BlockType = BlockType::Q8_0;
    const BITS: usize = 8;
    const I16_RUN: usize = 2;
    const ZERO_POINT: u8 = 128;

    #[inline(always)]
    fn stored_levels<S: Wide>(block: Block<'_, S>, _group: usize, step: usize) -> S::Words {
        block.s.xor(block.word(step), block.s.splat_byte(Self::ZERO_POINT))
    }
}

/// Q4_0, Q4_1, Q5_0 and Q5_1.
#[derive(Clone, Copy)]
pub struct Q4Q5<const BITS: usize, const OFFSET: bool>;

impl<const BITS: usize, const OFFSET: bool> Format for Q4Q5<BITS, OFFSET> {
    type SharedWith = Self;
    const TYPE: BlockType = match (BITS, OFFSET) {
        (4, false) => BlockType::Q4_0,
        (4, true) => BlockType::Q4_1,
        (_, false) => BlockType::Q5_0,
        (_, true) => BlockType::Q5_1,
    };
    const BITS: usize = BITS;
    const I16_RUN: usize = if BITS == 5 && OFFSET { 4 } else { 8 };
    const ZERO_POINT: u8 = if OFFSET { 0 } else { 1 << (BITS - 1) };
    const OFFSET: bool = OFFSET;

    #[inline(always)]
    fn stored_levels<S: Wide>(block: Block<'_, S>, _group: usize, step: usize) -> S::Words {
        let (s, nibbles) = (block.s, block.bits(BITS - 4 + step % 4, step / 4 * 4, 4, 0));
        if BITS == 4 {
            return nibbles;
        }
        s.xor(nibbles, s.shift_left(block.spread_bits(block.word(0), 4 * step), 4))
    }
}
