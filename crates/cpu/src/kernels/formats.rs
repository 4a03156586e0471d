//! What sets the quantized types apart. `dacapo-gguf` describes the fields of each.
//!
//! A weight is `unit * scale * (level - CENTRE)`, plus its group's offset.

use bytemuck::must_cast;
use dacapo_gguf::BlockType;

use crate::simd::Simd;
use crate::tile::{GROUP, STEPS, TILE_ROWS};

/// Eight rows of one interleaved block.
#[derive(Clone, Copy)]
pub struct Block<'a, S> {
    pub s: S,
    halves: &'a [[[u8; 16]; 2]],
    words: &'a [[[u8; 32]; 2]],
    side: usize,
}

impl<'a, S: Simd> Block<'a, S> {
    /// `side` is 0 for the tile's first eight rows and 1 for the others.
    #[inline(always)]
    pub fn new<F: Format>(s: S, bytes: &'a [u8], side: usize) -> Self {
        let (halves, words) = bytes[..F::BYTES * TILE_ROWS].split_at(F::UNITS * 2 * TILE_ROWS);
        Self { s, halves: halves.as_chunks().0.as_chunks().0, words: words.as_chunks().0.as_chunks().0, side }
    }

    /// That of the levels (0) or of the offsets (1).
    #[inline(always)]
    pub fn unit(self, index: usize) -> S::Floats {
        self.s.widen_f16(must_cast(self.halves[index][self.side]))
    }

    #[inline(always)]
    pub fn word(self, index: usize) -> S::Words {
        must_cast(self.words[index][self.side])
    }

    /// In each byte of a word, `count` bits from bit `from` on, moved to bit `to`.
    #[inline(always)]
    fn bits(self, index: usize, from: usize, count: usize, to: usize) -> S::Words {
        let s = self.s;
        s.shift_left(s.and(s.shift_right(self.word(index), from), s.splat_byte((1 << count) - 1)), to)
    }
}

pub trait Format: Copy {
    const TYPE: BlockType;
    const BYTES: usize = Self::TYPE.block_bytes();
    const GROUPS: usize = Self::TYPE.block_len() / GROUP;
    const BITS: usize;
    /// The steps whose products can be summed in 16 bits. They share a scale.
    const RUN: usize;
    const CENTRE: u8 = 0;
    const OFFSET: bool = false;
    const UNITS: usize = 1 + Self::OFFSET as usize;
    const SCALE_WORDS: usize = (Self::BYTES - 2 * Self::UNITS) / 4 - Self::GROUPS * Self::BITS;
    /// Whether files have levels, scales and units in that order, instead of the reverse.
    const LEVELS_FIRST: bool = false;

    /// Unsigned bytes, from a block whose words are still as the file has them.
    fn stored_levels<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words;

    /// In both i16 of each lane.
    #[inline(always)]
    fn scale<S: Simd>(block: Block<'_, S>, _group: usize, _run: usize) -> S::Words {
        block.s.splat_word(0x1_0001)
    }

    /// A lone group's offset is one unit. Of eight groups, this gives as i16 how many units are
    /// taken off the groups [`OFFSET_PAIRS`]`[pair]`.
    #[inline(always)]
    fn offsets<S: Simd>(block: Block<'_, S>, _pair: usize) -> S::Words {
        block.s.splat_word(0)
    }
}

pub const OFFSET_PAIRS: [[usize; 2]; 4] = [[0, 2], [1, 3], [4, 6], [5, 7]];

/// Evaluates `$body` with `$format` as the format of a block type, if that is quantized.
macro_rules! with_format {
    ($block_type:expr, $format:ident => $body:expr, $float:pat => $otherwise:expr) => {
        with_format!(@ $block_type, $format, $body, $float, $otherwise;
            Q8_0 Bytes, Q4_0 Small<4, false>, Q4_1 Small<4, true>, Q5_0 Small<5, false>, Q5_1 Small<5, true>,
            Q4K Large<4>, Q5K Large<5>, Q6K SixBits)
    };
    (@ $block_type:expr, $format:ident, $body:expr, $float:pat, $otherwise:expr;
        $($name:ident $type:ident $(<$($parameter:literal),*>)?),*) => {
        match $block_type {
            $(BlockType::$name => {
                type $format = crate::kernels::formats::$type$(<$($parameter),*>)?;
                $body
            })*
            $float => $otherwise,
        }
    };
}
pub(super) use with_format;

pub fn has_tiles(block_type: BlockType) -> bool {
    with_format!(block_type, F => F::TYPE == block_type, _ => false)
}

/// Q8_0. Its products fit in 16 bits only because the activations' scale is chosen for that.
#[derive(Clone, Copy)]
pub struct Bytes;

impl Format for Bytes {
    const TYPE: BlockType = BlockType::Q8_0;
    const BITS: usize = 8;
    const RUN: usize = 2;
    const CENTRE: u8 = 128;

    #[inline(always)]
    fn stored_levels<S: Simd>(block: Block<'_, S>, _group: usize, step: usize) -> S::Words {
        block.s.xor(block.word(step), block.s.splat_byte(Self::CENTRE))
    }
}

/// Q4_0, Q4_1, Q5_0 and Q5_1.
#[derive(Clone, Copy)]
pub struct Small<const BITS: usize, const OFFSET: bool>;

impl<const BITS: usize, const OFFSET: bool> Format for Small<BITS, OFFSET> {
    const TYPE: BlockType = match (BITS, OFFSET) {
        (4, false) => BlockType::Q4_0,
        (4, true) => BlockType::Q4_1,
        (_, false) => BlockType::Q5_0,
        (_, true) => BlockType::Q5_1,
    };
    const BITS: usize = BITS;
    const RUN: usize = if BITS == 5 && OFFSET { 4 } else { 8 };
    const CENTRE: u8 = if OFFSET { 0 } else { 1 << (BITS - 1) };
    const OFFSET: bool = OFFSET;

    #[inline(always)]
    fn stored_levels<S: Simd>(block: Block<'_, S>, _group: usize, step: usize) -> S::Words {
        let (s, nibbles) = (block.s, block.bits(BITS - 4 + step % 4, step / 4 * 4, 4, 0));
        if BITS == 4 {
            return nibbles;
        }
        // Copies of the step's four fifth bits, seven apart, have bit `i` at the start of byte `i`.
        let four = s.and(s.shift_right(block.word(0), 4 * step), s.splat_word(0xf));
        let twice = s.xor(four, s.shift_left(four, 7));
        let fifth = s.and(s.xor(twice, s.shift_left(twice, 14)), s.splat_byte(1));
        s.xor(nibbles, s.shift_left(fifth, 4))
    }
}

/// Q4_K and Q5_K.
#[derive(Clone, Copy)]
pub struct Large<const BITS: usize>;

impl<const BITS: usize> Large<BITS> {
    /// The 6-bit scales (`field` 0) or offsets (1) of the first or last four groups, a byte for each.
    #[inline(always)]
    fn six_bits<S: Simd>(block: Block<'_, S>, field: usize, last_four: bool) -> S::Words {
        if last_four {
            block.s.xor(block.bits(2, 4 * field, 4, 0), block.bits(field, 6, 2, 4))
        } else {
            block.bits(field, 0, 6, 0)
        }
    }
}

impl<const BITS: usize> Format for Large<BITS> {
    const TYPE: BlockType = if BITS == 4 { BlockType::Q4K } else { BlockType::Q5K };
    const BITS: usize = BITS;
    const RUN: usize = if BITS == 4 { 8 } else { 4 };
    const OFFSET: bool = true;

    #[inline(always)]
    fn stored_levels<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let nibbles = block.bits(3 + (BITS - 4 + group / 2) * STEPS + step, group % 2 * 4, 4, 0);
        if BITS == 4 { nibbles } else { block.s.xor(nibbles, block.bits(3 + step, group, 1, 4)) }
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<'_, S>, group: usize, _run: usize) -> S::Words {
        block.s.spread_byte(Self::six_bits(block, 0, group >= 4), group % 4)
    }

    #[inline(always)]
    fn offsets<S: Simd>(block: Block<'_, S>, pair: usize) -> S::Words {
        let s = block.s;
        s.and(s.shift_right(Self::six_bits(block, 1, pair >= 2), pair % 2 * 8), s.splat_word(0x00ff_00ff))
    }
}

/// Q6_K.
#[derive(Clone, Copy)]
pub struct SixBits;

impl Format for SixBits {
    const TYPE: BlockType = BlockType::Q6K;
    const BITS: usize = 6;
    const RUN: usize = 4;
    const CENTRE: u8 = 32;
    const LEVELS_FIRST: bool = true;

    #[inline(always)]
    fn stored_levels<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let (half, group) = (group / 4, group % 4);
        let nibbles = block.bits((2 * half + group % 2) * STEPS + step, group / 2 * 4, 4, 0);
        block.s.xor(nibbles, block.bits((4 + half) * STEPS + step, 2 * group, 2, 4))
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<'_, S>, group: usize, run: usize) -> S::Words {
        block.s.spread_byte(block.word(group / 2), group % 2 * 2 + run)
    }
}
