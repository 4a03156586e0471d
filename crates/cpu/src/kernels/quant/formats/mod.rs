//! What sets the quantized types apart. `dacapo-gguf` describes the fields of each.
//!
//! A weight is `unit * scale * (level - CENTRE)`, plus its group's offset.

pub mod codebook;
pub mod k_quants;
pub mod legacy;
pub mod nonlinear;

use bytemuck::{cast, pod_read_unaligned};
use dacapo_gguf::BlockType;

use crate::layout::tile::{GROUP, STEPS, TILE_ROWS, unpack_levels};
use crate::simd::{Line, Wide};

/// One interleaved block.
#[derive(Clone, Copy)]
pub struct Block<'a, S> {
    pub s: S,
    head: &'a [u8],
    words: &'a [[u8; 4 * TILE_ROWS]],
}

impl<'a, S: Wide> Block<'a, S> {
    #[inline(always)]
    pub fn new<F: Format>(s: S, bytes: &'a [u8]) -> Self {
        let (head, words) = bytes[..F::BYTES * TILE_ROWS].split_at(F::HEAD * TILE_ROWS);
        Self { s, head, words: words.as_chunks().0 }
    }

    #[inline(always)]
    fn half(self, index: usize) -> Line {
        pod_read_unaligned(&self.head[index * size_of::<Line>()..][..size_of::<Line>()])
    }

    #[inline(always)]
    pub fn word(self, index: usize) -> S::Words {
        cast(self.words[index])
    }

    /// Four bits from bit `from` on, as a byte each.
    #[inline(always)]
    fn spread_bits(self, words: S::Words, from: usize) -> S::Words {
        // Copies of them, seven apart, have bit `i` at the start of byte `i`.
        let (s, four) = (self.s, self.s.and(self.s.shift_right(words, from), self.s.splat_word(0xf)));
        let twice = s.xor(four, s.shift_left(four, 7));
        s.and(s.xor(twice, s.shift_left(twice, 14)), s.splat_byte(1))
    }

    /// In each byte of a word, `count` bits from bit `from` on, moved to bit `to`.
    #[inline(always)]
    fn bits(self, index: usize, from: usize, count: usize, to: usize) -> S::Words {
        let s = self.s;
        s.shift_left(s.and(s.shift_right(self.word(index), from), s.splat_byte((1 << count) - 1)), to)
    }
}

pub trait Format: Copy {
    /// Itself, or another whose unpacked blocks are multiplied by the same code, which saves compiling it.
    type Like: Format;
    const TYPE: BlockType;
    const BYTES: usize = Self::TYPE.block_bytes();
    const GROUPS: usize = Self::TYPE.block_len() / GROUP;
    /// Of a level as it is packed. With none, a tile keeps the file's words.
    const BITS: usize;
    /// The steps that share a scale.
    const SCALED: usize = STEPS;
    /// Those of them whose products can be summed in 16 bits.
    const SHORT_RUN: usize = Self::SCALED;
    const CENTRE: u8 = 0;
    const OFFSET: bool = false;
    const UNITS: usize = 1 + Self::OFFSET as usize;
    /// The bytes of a block that are not words: its units, as a rule.
    const HEAD: usize = 2 * Self::UNITS;
    const SCALE_WORDS: usize = (Self::BYTES - Self::HEAD) / 4 - Self::GROUPS * Self::BITS;
    /// The pairs of offsets of a block of several groups.
    const PAIRS: usize = if Self::OFFSET { Self::GROUPS * STEPS / Self::SCALED / 2 } else { 0 };
    /// Whether files have the head after the words.
    const HEAD_LAST: bool = false;
    /// Whether files have the levels' words before the scales'.
    const LEVELS_FIRST: bool = false;

    /// What is to be packed, from a block whose words are still as the file has them.
    fn stored_levels<S: Wide>(block: Block<'_, S>, group: usize, step: usize) -> S::Words;

    /// Unsigned bytes.
    #[inline(always)]
    fn levels<S: Wide>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let (s, first) = (block.s, Self::SCALE_WORDS + group * Self::BITS);
        let packed = unpack_levels(s, Self::BITS, step, |word| block.word(first + word));
        match const { centred(Self::TYPE.table(), Self::CENTRE) } {
            Some(table) => s.translate(table, packed),
            None => packed,
        }
    }

    /// That of the levels (0) or of the offsets (1).
    #[inline(always)]
    fn unit<S: Wide>(block: Block<'_, S>, index: usize) -> S::Floats {
        block.s.widen_f16(block.half(index))
    }

    /// The scale of a group's step, as a word and which of its signed bytes it is. Lone groups have none.
    #[inline(always)]
    fn scale<S: Wide>(block: Block<'_, S>, _group: usize, _step: usize) -> (S::Words, usize) {
        (block.s.splat_word(1), 0)
    }

    /// A lone group's offset is one unit. Otherwise, this gives as i16 how many units are taken off the
    /// two runs of [`offset_pair`].
    #[inline(always)]
    fn offsets<S: Wide>(block: Block<'_, S>, _pair: usize) -> S::Words {
        block.s.splat_word(0)
    }
}

/// Which runs of [`Format::SCALED`] steps have their offsets side by side.
pub const fn offset_pair(pair: usize) -> [usize; 2] {
    let first = pair / 2 * 4 + pair % 2;
    [first, first + 2]
}

const fn centred(table: Option<[i8; 16]>, centre: u8) -> Option<[u8; 16]> {
    let Some(table) = table else { return None };
    let (mut levels, mut index) = ([0; 16], 0);
    while index < levels.len() {
        levels[index] = centre.wrapping_add_signed(table[index]);
        index += 1;
    }
    Some(levels)
}

/// Evaluates `$body` with `$format` as the format of a block type, if that is quantized.
macro_rules! with_format {
    ($block_type:expr, $format:ident => $body:expr, $float:pat => $otherwise:expr) => {
        with_format!(@ $block_type, $format, $body, $float, $otherwise;
            Q8_0 legacy::Bytes, Q4_0 legacy::Small<4, false>, Q4_1 legacy::Small<4, true>,
            Q5_0 legacy::Small<5, false>, Q5_1 legacy::Small<5, true>,
            Q2K k_quants::TwoBits, Q3K k_quants::ThreeBits, Q4K k_quants::Large<4>, Q5K k_quants::Large<5>, Q6K k_quants::SixBits,
            IQ4NL nonlinear::Nonlinear, IQ4XS nonlinear::Grouped, MXFP4 nonlinear::Microscaled;
            IQ1S, IQ1M, IQ2XXS, IQ2XS, IQ2S, IQ3XXS, IQ3S)
    };
    (@ $block_type:expr, $format:ident, $body:expr, $float:pat, $otherwise:expr;
        $($name:ident $module:ident::$type:ident $(<$($parameter:literal),*>)?),*; $($coded:ident),*) => {
        match $block_type {
            $(dacapo_gguf::BlockType::$name => {
                type $format = crate::kernels::quant::formats::$module::$type$(<$($parameter),*>)?;
                $body
            })*
            $(dacapo_gguf::BlockType::$coded => {
                type $format = crate::kernels::quant::formats::codebook::Coded<{ dacapo_gguf::BlockType::$coded as usize }>;
                $body
            })*
            $float => $otherwise,
        }
    };
}
pub(crate) use with_format;
