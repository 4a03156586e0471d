//! How each quantized type is unpacked from its [tiles](crate::tile).
//!
//! A weight is `unit * scale * (level - CENTRE) + offset`. A group is 32 columns, taken in eight
//! steps of four. `dacapo-gguf` describes the fields of each type.

use dacapo_gguf::BlockType;

use crate::simd::Simd;
use crate::tile::{Fields, TILE_ROWS};

pub const GROUP: usize = 32;
pub const STEPS: usize = 8;

/// Eight rows of one block of a tile.
#[derive(Clone, Copy)]
pub struct Block<'a, S> {
    s: S,
    halves: &'a [u8],
    words: &'a [u8],
}

impl<'a, S: Simd> Block<'a, S> {
    /// `side` is 0 for the tile's first eight rows and 1 for the others.
    #[inline(always)]
    pub fn new<F: Format>(s: S, bytes: &'a [u8], side: usize) -> Self {
        let words = const { Fields::of(F::TYPE).halves } * 2 * TILE_ROWS;
        Self { s, halves: &bytes[side * 16..], words: &bytes[words + side * 32..] }
    }

    /// The `index`th f16 field.
    #[inline(always)]
    pub fn float(self, index: usize) -> S::Floats {
        self.s.widen_f16(bytemuck::pod_read_unaligned(&self.halves[index * 2 * TILE_ROWS..][..16]))
    }

    #[inline(always)]
    fn word(self, index: usize) -> S::Words {
        bytemuck::pod_read_unaligned(&self.words[index * 4 * TILE_ROWS..][..32])
    }

    /// In each byte of a field, `count` bits from bit `from` on, moved to bit `to`.
    #[inline(always)]
    fn bits(self, index: usize, from: usize, count: usize, to: usize) -> S::Words {
        let (s, word) = (self.s, self.word(index));
        let moved = if from >= to { s.shift_right(word, from - to) } else { s.shift_left(word, to - from) };
        s.and(moved, s.splat_word(0x0101_0101 * (((1 << count) - 1) << to)))
    }
}

pub trait Format {
    const TYPE: BlockType;
    const BYTES: usize = Self::TYPE.block_bytes();
    const GROUPS: usize = Self::TYPE.block_len() / GROUP;
    /// The steps whose products can be summed in 16 bits. They share a scale.
    const RUN: usize;
    const CENTRE: u8 = 0;
    /// Whether there is an offset, whose unit is the second f16 field. The first is the unit.
    const OFFSET: bool = false;

    /// Unsigned bytes.
    fn levels<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words;

    /// In both i16 of each lane.
    #[inline(always)]
    fn scale<S: Simd>(block: Block<'_, S>, _group: usize, _run: usize) -> S::Words {
        block.s.splat_word(0x1_0001)
    }

    /// For blocks of eight groups: as pairs of i16, how many units are taken off groups
    /// [`OFFSET_PAIRS`]`[index]`.
    #[inline(always)]
    fn offsets<S: Simd>(block: Block<'_, S>, _index: usize) -> S::Words {
        block.s.splat_word(0)
    }
}

pub const OFFSET_PAIRS: [[usize; 2]; 4] = [[0, 2], [1, 3], [4, 6], [5, 7]];

/// Runs `$body` with `$format` as the format of a block type, or `$float` if it is not quantized.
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
                type $format = super::formats::$type$(<$($parameter),*>)?;
                $body
            })*
            $float => $otherwise,
        }
    };
}
pub(super) use with_format;

/// Q8_0. Its products fit in 16 bits only because the activations' scale is chosen for that.
pub struct Bytes;

impl Format for Bytes {
    const TYPE: BlockType = BlockType::Q8_0;
    const RUN: usize = 2;
    const CENTRE: u8 = 128;

    #[inline(always)]
    fn levels<S: Simd>(block: Block<'_, S>, _group: usize, step: usize) -> S::Words {
        block.word(step)
    }
}

/// Q4_0, Q4_1, Q5_0 and Q5_1.
pub struct Small<const BITS: usize, const OFFSET: bool>;

impl<const BITS: usize, const OFFSET: bool> Format for Small<BITS, OFFSET> {
    const TYPE: BlockType = match (BITS, OFFSET) {
        (4, false) => BlockType::Q4_0,
        (4, true) => BlockType::Q4_1,
        (_, false) => BlockType::Q5_0,
        (_, true) => BlockType::Q5_1,
    };
    const RUN: usize = if BITS == 5 && OFFSET { 4 } else { 8 };
    const CENTRE: u8 = if OFFSET { 0 } else { 1 << (BITS - 1) };
    const OFFSET: bool = OFFSET;

    #[inline(always)]
    fn levels<S: Simd>(block: Block<'_, S>, _group: usize, step: usize) -> S::Words {
        let nibbles = block.bits(BITS - 4 + step % 4, step / 4 * 4, 4, 0);
        if BITS == 4 { nibbles } else { block.s.or(nibbles, block.bits(0, step, 1, 4)) }
    }
}

/// Q4_K and Q5_K.
pub struct Large<const BITS: usize>;

impl<const BITS: usize> Large<BITS> {
    /// The 6-bit scales (`field` 0) or offsets (1) of the first or last four groups, a byte for each.
    #[inline(always)]
    fn six_bits<S: Simd>(block: Block<'_, S>, field: usize, last_four: bool) -> S::Words {
        if last_four {
            block.s.or(block.bits(2, 4 * field, 4, 0), block.bits(field, 6, 2, 4))
        } else {
            block.bits(field, 0, 6, 0)
        }
    }
}

impl<const BITS: usize> Format for Large<BITS> {
    const TYPE: BlockType = if BITS == 4 { BlockType::Q4K } else { BlockType::Q5K };
    const RUN: usize = if BITS == 4 { 8 } else { 4 };
    const OFFSET: bool = true;

    #[inline(always)]
    fn levels<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let nibbles = block.bits(3 + (BITS - 4 + group / 2) * STEPS + step, group % 2 * 4, 4, 0);
        if BITS == 4 { nibbles } else { block.s.or(nibbles, block.bits(3 + step, group, 1, 4)) }
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<'_, S>, group: usize, _run: usize) -> S::Words {
        block.s.spread_byte(Self::six_bits(block, 0, group >= 4), group % 4)
    }

    #[inline(always)]
    fn offsets<S: Simd>(block: Block<'_, S>, index: usize) -> S::Words {
        let s = block.s;
        s.and(s.shift_right(Self::six_bits(block, 1, index >= 2), index % 2 * 8), s.splat_word(0x00ff_00ff))
    }
}

/// Q6_K.
pub struct SixBits;

impl Format for SixBits {
    const TYPE: BlockType = BlockType::Q6K;
    const RUN: usize = 4;
    const CENTRE: u8 = 32;

    #[inline(always)]
    fn levels<S: Simd>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let (half, group) = (group / 4, group % 4);
        let nibbles = block.bits((2 * half + group % 2) * STEPS + step, group / 2 * 4, 4, 0);
        block.s.or(nibbles, block.bits((4 + half) * STEPS + step, 2 * group, 2, 4))
    }

    #[inline(always)]
    fn scale<S: Simd>(block: Block<'_, S>, group: usize, run: usize) -> S::Words {
        block.s.spread_byte(block.word(6 * STEPS + group / 2), group % 2 * 2 + run)
    }
}
