//! IQ1, IQ2 and IQ3: blocks of 256 weights, in which a few neighbours at a time are an entry of a codebook.
//!
//! The types differ only in their codebooks and in where their bits lie. So each is described as data, which
//! back ends can read too.
//!
//! The codebooks are part of the format, and are ggml's (MIT licence, copyright the ggml authors).
//! `tools/generate/block_vectors.py` writes them to `codebooks/`, as 16 bits for each entry.

use super::{Block, BlockType, extreme, inverse, read_f16, write_f16};

const LEN: usize = 256;

/// A run of bits that a block has once for every `span` weights.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub span: usize,
    pub width: usize,
    /// The bit at which the field's first instance starts. Instances come in runs of four that are `period` bits
    /// apart, and within a run they are `step` bits apart.
    pub start: usize,
    pub step: usize,
    pub period: usize,
}

/// A weight is `factor * unit * (2 * scale + 1)` times its value in the entry, changed by the signs.
#[derive(Clone, Copy, Debug)]
pub struct Coding {
    pub bytes: usize,
    /// The entries end to end, each of `index.span` values.
    pub codebook: &'static [i8],
    pub factor: f32,
    /// The four nibbles of an f16.
    pub unit: Field,
    pub scale: Field,
    pub index: Field,
    /// The index's high bits.
    pub index_high: Field,
    /// With 8 bits, one for each weight. With 7, the eighth is their parity. With 1, it is the sign of a 1
    /// that is added to each value.
    pub signs: Field,
}

const fn field(span: usize, width: usize, start: usize) -> Field {
    Field { span, width, start, step: width, period: 4 * width }
}

/// Replaces each entry's small numbers by the values that they stand for.
const fn expand<const N: usize>(stored: &[u8], values: &[i8]) -> [i8; N] {
    let (bits, mut out, mut i) = (stored.len() * 8 / N, [0; N], 0);
    while i < N {
        out[i] = values[(stored[i * bits / 8] >> (i * bits % 8)) as usize % (1 << bits)];
        i += 1;
    }
    out
}

macro_rules! codebook {
    ($name:ident, $file:literal, $entries:literal x $len:literal, $values:expr) => {
        static $name: [i8; $entries * $len] = expand(include_bytes!(concat!("codebooks/", $file)), &$values);
    };
}

codebook!(IQ1, "iq1_s.bin", 2048 x 8, [-8, 0, 8]);
codebook!(IQ2_XXS, "iq2_xxs.bin", 256 x 8, [8, 25, 43]);
codebook!(IQ2_XS, "iq2_xs.bin", 512 x 8, [8, 25, 43]);
codebook!(IQ2_S, "iq2_s.bin", 1024 x 8, [8, 25, 43]);
codebook!(IQ3_XXS, "iq3_xxs.bin", 256 x 4, [4, 12, 20, 28, 36, 44, 52, 62]);
codebook!(IQ3_S, "iq3_s.bin", 512 x 4, [1, 3, 5, 7, 9, 11, 13, 15]);

impl BlockType {
    /// `None` for the types without a codebook.
    pub const fn coding(self) -> Option<Coding> {
        let (unit, none) = (field(64, 4, 0), field(LEN, 0, 0));
        Some(match self {
            Self::IQ1S => Coding {
                bytes: 50,
                codebook: &IQ1,
                factor: 0.125,
                unit,
                index: field(8, 8, 16),
                index_high: Field { period: 16, ..field(8, 3, 272) },
                scale: field(32, 3, 272 + 12).every(16),
                signs: field(32, 1, 272 + 15).every(16),
            },
            Self::IQ1M => Coding {
                bytes: 56,
                codebook: &IQ1,
                factor: 0.125,
                index: field(8, 8, 0),
                index_high: field(8, 3, 256).every(4),
                signs: field(8, 1, 256 + 3).every(4),
                scale: Field { period: 16, ..field(16, 3, 384) },
                unit: field(64, 4, 384 + 12).every(16),
            },
            Self::IQ2XXS => Coding {
                bytes: 66,
                codebook: &IQ2_XXS,
                factor: 0.125,
                unit,
                index: Field { period: 64, ..field(8, 8, 16) },
                index_high: none,
                signs: Field { period: 64, ..field(8, 7, 48) },
                scale: field(32, 4, 48 + 28).every(64),
            },
            Self::IQ2XS => Coding {
                bytes: 74,
                codebook: &IQ2_XS,
                factor: 0.125,
                unit,
                index: field(8, 9, 16).every(16),
                index_high: none,
                signs: field(8, 7, 16 + 9).every(16),
                scale: field(16, 4, 528),
            },
            Self::IQ2S => Coding {
                bytes: 82,
                codebook: &IQ2_S,
                factor: 0.125,
                unit,
                index: field(8, 8, 16),
                signs: field(8, 8, 272),
                index_high: field(8, 2, 528),
                scale: field(16, 4, 592),
            },
            Self::IQ3XXS => Coding {
                bytes: 98,
                codebook: &IQ3_XXS,
                factor: 0.25,
                unit,
                index: field(4, 8, 16),
                index_high: none,
                signs: Field { period: 32, ..field(8, 7, 528) },
                scale: field(32, 4, 528 + 28).every(32),
            },
            Self::IQ3S => Coding {
                bytes: 110,
                codebook: &IQ3_S,
                factor: 1.0,
                unit,
                index: field(4, 8, 16),
                index_high: field(4, 1, 528),
                signs: field(8, 8, 592),
                scale: field(32, 4, 848),
            },
            _ => return None,
        })
    }
}

impl Field {
    const fn every(self, step: usize) -> Self {
        Self { step, period: 4 * step, ..self }
    }

    /// The byte and the bit at which the field of this weight starts.
    #[inline(always)]
    fn locate(self, weight: usize) -> (usize, usize) {
        let number = weight / self.span;
        let bit = self.start + number / 4 * self.period + number % 4 * self.step;
        (bit / 8, bit % 8)
    }

    #[inline(always)]
    pub fn read(self, block: &[u8], weight: usize) -> usize {
        let (byte, bit) = self.locate(weight);
        let next = if bit + self.width > 8 { block[byte + 1] } else { 0 };
        usize::from(u16::from_le_bytes([block[byte], next])) >> bit & ((1 << self.width) - 1)
    }

    fn write(self, value: usize, block: &mut [u8], weight: usize) {
        let (byte, bit) = self.locate(weight);
        let bits = (value & ((1 << self.width) - 1)) << bit;
        block[byte..].iter_mut().zip((bits as u16).to_le_bytes()).for_each(|(byte, bits)| *byte |= bits);
    }
}

impl Coding {
    /// `factor * unit`.
    #[inline(always)]
    pub fn unit_of(&self, block: &[u8]) -> f32 {
        let bits: usize = (0..4).map(|nibble| self.unit.read(block, 64 * nibble) << (4 * nibble)).sum();
        self.factor * read_f16(&bits.to_le_bytes())
    }

    /// The signed values of the eight weights from `first` on.
    #[inline(always)]
    pub fn values_of(&self, block: &[u8], first: usize) -> [i8; 8] {
        let (mut values, len) = ([0; 8], self.index.span);
        for (values, at) in values.chunks_exact_mut(len).zip((first..).step_by(len)) {
            let index = self.index.read(block, at) | self.index_high.read(block, at) << self.index.width;
            values.copy_from_slice(&self.codebook[index * len..][..len]);
        }
        let signs = self.signs.read(block, first) as u8;
        let signs = match self.signs.width {
            1 => return values.map(|value| value.wrapping_add(if signs == 0 { 1 } else { -1 })),
            7 => signs | (signs.count_ones() as u8) << 7,
            _ => signs,
        };
        // A 1 in each byte that is to be negated. No magnitude is 0, so nothing carries.
        let chosen = (u64::from(signs) * 0x0101_0101_0101_0101) & 0x8040_2010_0804_0201;
        let ones = (chosen + 0x7f7f_7f7f_7f7f_7f7f) >> 7 & 0x0101_0101_0101_0101;
        let magnitudes = u64::from_le_bytes(values.map(i8::cast_unsigned));
        ((magnitudes ^ (ones * 0xff)) + ones).to_le_bytes().map(u8::cast_signed)
    }
}

/// The type that is `BlockType::ALL[TYPE]`.
pub struct Coded<const TYPE: usize>;

impl<const TYPE: usize> Coded<TYPE> {
    const CODING: Coding = BlockType::ALL[TYPE].coding().expect("the type has a codebook");

    fn nearest(values: &[f32], inverse: f32) -> usize {
        let Coding { codebook, index, signs, .. } = Self::CODING;
        let mut wanted = [0; 8];
        for (wanted, value) in wanted.iter_mut().zip(values) {
            *wanted = (inverse * if signs.width == 1 { *value } else { value.abs() }).round() as i8;
        }
        let distance = |entry: &[i8]| {
            (0..index.span).fold(0, |sum, i| u16::wrapping_add(sum, entry[i].abs_diff(wanted[i]).into()))
        };
        let distances = codebook.chunks_exact(index.span).map(distance);
        distances.enumerate().min_by_key(|&(_, distance)| distance).map_or(0, |(index, _)| index)
    }
}

impl<const TYPE: usize> Block for Coded<TYPE> {
    const LEN: usize = LEN;
    const BYTES: usize = Self::CODING.bytes;

    fn decode(block: &[u8], out: &mut [f32]) {
        let unit = Self::CODING.unit_of(block);
        for (run, out) in out.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let scale = unit * (2 * Self::CODING.scale.read(block, 8 * run) as i32 + 1) as f32;
            *out = Self::CODING.values_of(block, 8 * run).map(|value| scale * f32::from(value));
        }
    }

    /// A simple encoder for tests. Quantizing a model to these types needs a search that weighs its errors.
    fn encode(values: &[f32], block: &mut [u8]) {
        let Coding { codebook, factor, unit, scale, index, index_high, signs, .. } = Self::CODING;
        let largest = f32::from(codebook.iter().fold(0, |largest, &value| value.max(largest)));
        // With only three levels, clipping a group's largest weights costs less than spreading them.
        let reach = largest * if signs.width == 1 { 2.0 } else { 1.0 };
        let (top, mut bits) = ((1 << scale.width) - 1, [0; 2]);
        let step =
            factor * write_f16(extreme(values).abs() / (factor * reach * (2 * top + 1) as f32), &mut bits);
        for nibble in 0..4 {
            unit.write(usize::from(u16::from_le_bytes(bits)) >> (4 * nibble), block, 64 * nibble);
        }
        for at in (0..LEN).step_by(signs.span) {
            let values = &values[at..][..signs.span];
            let mut negative = match signs.width {
                1 => usize::from(values.iter().sum::<f32>() < 0.0),
                _ => (0..8).map(|i| usize::from(values[i] < 0.0) << i).sum(),
            };
            if signs.width == 7 && negative.count_ones() % 2 == 1 {
                negative ^= 1 << (0..8).min_by_key(|&i| values[i].abs().to_bits()).unwrap_or(0);
            }
            signs.write(negative, block, at);
        }
        for first in (0..LEN).step_by(scale.span) {
            let chosen = ((extreme(&values[first..][..scale.span]).abs() * inverse(2.0 * reach * step))
                as usize)
                .min(top);
            scale.write(chosen, block, first);
            for at in (first..first + scale.span).step_by(index.span) {
                let nearest =
                    Self::nearest(&values[at..][..index.span], inverse(step * (2 * chosen + 1) as f32));
                index.write(nearest, block, at);
                index_high.write(nearest >> index.width, block, at);
            }
        }
    }
}
