//! IQ1, IQ2 and IQ3. Tiles keep their bits as they are, and each lane looks up its own row's entries.

use bytemuck::cast;
use dacapo_gguf::{BlockType, Coding, Field};

use super::{Block, Format};
use crate::layout::tile::{GROUP, STEPS, TILE_ROWS};
use crate::simd::Wide;

/// The type that is `BlockType::ALL[TYPE]`.
#[derive(Clone, Copy)]
pub struct Coded<const TYPE: usize>;

impl<const TYPE: usize> Coded<TYPE> {
    const CODING: Coding = Self::TYPE.coding().expect("the type has a codebook");

    /// The field of a block's `weight`th weight. None lies across two words.
    #[inline(always)]
    fn read<S: Wide>(block: Block<'_, S>, field: Field, weight: usize) -> S::Words {
        let (s, number) = (block.s, weight / field.span);
        if field.width == 0 {
            return s.splat_word(0);
        }
        let bit = field.start - 8 * Self::HEAD + number / 4 * field.period + number % 4 * field.step;
        s.and(s.shift_right(block.word(bit / 32), bit % 32), s.splat_word((1 << field.width) - 1))
    }
}

impl<const TYPE: usize> Format for Coded<TYPE> {
    type SharedWith = Self;
    const TYPE: BlockType = BlockType::ALL[TYPE];
    const BITS: usize = 0;
    const STEPS_PER_SCALE: usize = Self::CODING.scale.span / 4;
    const I16_RUN: usize = match Self::TYPE {
        BlockType::IQ1S | BlockType::IQ1M | BlockType::IQ3S => Self::STEPS_PER_SCALE,
        _ => 2,
    };
    const ZERO_POINT: u8 = 64;
    /// IQ1_M has its unit among its words.
    const HEAD: usize = Self::BYTES % 4;

    fn stored_levels<S: Wide>(_block: Block<'_, S>, _group: usize, _step: usize) -> S::Words {
        unreachable!("no bits are packed")
    }

    #[inline(always)]
    fn levels<S: Wide>(block: Block<'_, S>, group: usize, step: usize) -> S::Words {
        let Coding { codebook, index, index_high, signs, .. } = Self::CODING;
        let (s, weight, entry_words) = (block.s, group * GROUP + step * (GROUP / STEPS), index.span / 4);
        let high = s.shift_left(Self::read(block, index_high, weight), index.width);
        let entry = s.shift_left(s.xor(Self::read(block, index, weight), high), entry_words - 1);
        let values = s.gather(codebook, s.xor(entry, s.splat_word((step % entry_words) as u32)));
        let mut bits = Self::read(block, signs, weight);
        if signs.width == 1 {
            // Bytes of 128 + value lose 63 or, with the sign, 65.
            let two = s.and(
                s.shift_right_signed(s.shift_left(bits, 31), 31),
                s.splat_word(0x0202_0202_u32.wrapping_neg()),
            );
            let raised =
                s.add_words(s.xor(values, s.splat_byte(128)), s.splat_word(0x3f3f_3f3f_u32.wrapping_neg()));
            return s.add_words(raised, two);
        }
        if signs.width == 7 && step % 2 == 1 {
            let folded = s.and(s.xor(bits, s.shift_right(bits, 4)), s.splat_word(0xf));
            bits = s.xor(bits, s.translate(PARITIES, folded));
        }
        let negated = block.spread_bits(bits, step % 2 * 4);
        // 64 + value is value ^ 64, and 64 - value is (value ^ 63) + 1.
        s.add_words(
            s.xor(values, s.translate([64, 63, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0], negated)),
            negated,
        )
    }

    #[inline(always)]
    fn unit<S: Wide>(block: Block<'_, S>, _index: usize) -> S::Floats {
        let (s, mut halves) = (block.s, [0; TILE_ROWS]);
        if Self::HEAD > 0 {
            halves = block.half(0);
        } else {
            let mut bits = s.splat_word(0);
            for nibble in 0..4 {
                bits =
                    s.xor(bits, s.shift_left(Self::read(block, Self::CODING.unit, 64 * nibble), 4 * nibble));
            }
            for (half, bits) in halves.iter_mut().zip(cast::<_, [u32; TILE_ROWS]>(bits)) {
                *half = bits as u16;
            }
        }
        s.mul(s.widen_f16(halves), s.splat(Self::CODING.factor))
    }

    #[inline(always)]
    fn scale<S: Wide>(block: Block<'_, S>, group: usize, step: usize) -> (S::Words, usize) {
        let (s, stored) =
            (block.s, Self::read(block, Self::CODING.scale, group * GROUP + step * (GROUP / STEPS)));
        (s.xor(s.shift_left(stored, 1), s.splat_word(1)), 0)
    }
}

/// Each nibble's parity, as the eighth bit.
const PARITIES: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
