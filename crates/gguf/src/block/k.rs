//! K-quants: blocks of 256 weights in groups, whose own scales are quantized against an f16 one.

use std::array;

use super::{Block, extreme, inverse, range, read_f16, write_f16};

const LEN: usize = 256;

/// Q4_K and Q5_K, in 8 groups of 32: the f16 units of the scales and of the offsets, 12 bytes of
/// 6-bit scales and offsets, 32 bytes of fifth bits (bit `g` for group `g`) if there are any, then
/// 32 bytes of nibbles for each pair of groups.
pub struct Offset<const BITS: usize>;

impl<const BITS: usize> Block for Offset<BITS> {
    const LEN: usize = LEN;
    const BYTES: usize = 16 + LEN * BITS / 8;

    fn decode(block: &[u8], out: &mut [f32]) {
        let (scale_unit, offset_unit) = (read_f16(block), read_f16(&block[2..]));
        let (fifth_bits, nibbles) = block[16..].split_at((BITS - 4) * 32);
        for (group, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            let (scale, offset) = unpack_group(&block[4..16], group);
            let (scale, offset) = (scale_unit * f32::from(scale), offset_unit * f32::from(offset));
            let nibbles = &nibbles[group / 2 * 32..][..32];
            for i in 0..32 {
                let fifth = if BITS == 5 { fifth_bits[i] >> group & 1 } else { 0 };
                let level = nibbles[i] >> (group % 2 * 4) & 15 | fifth << 4;
                out[i] = scale * f32::from(level) - offset;
            }
        }
    }

    fn encode(values: &[f32], block: &mut [u8]) {
        let top = (1 << BITS) - 1;
        let ranges: [_; 8] = array::from_fn(|group| range(&values[group * 32..][..32]));
        let offsets = ranges.map(|(minimum, _)| (-minimum).max(0.0));
        let scales: [_; 8] = array::from_fn(|group| (ranges[group].1 + offsets[group]) / f32::from(top));
        let scale_unit = write_f16(extreme(&scales) / 63.0, block);
        let offset_unit = write_f16(extreme(&offsets) / 63.0, &mut block[2..]);

        let (head, levels) = block.split_at_mut(16);
        let (fifth_bits, nibbles) = levels.split_at_mut((BITS - 4) * 32);
        for (group, values) in values.chunks_exact(32).enumerate() {
            let (scale, offset) =
                (steps(scales[group], scale_unit, 63), steps(offsets[group], offset_unit, 63));
            pack_group(scale, offset, &mut head[4..], group);
            let (scale, offset) = (scale_unit * f32::from(scale), offset_unit * f32::from(offset));
            for (i, value) in values.iter().enumerate() {
                let level = steps(value + offset, scale, top);
                nibbles[group / 2 * 32 + i] |= (level & 15) << (group % 2 * 4);
                if BITS == 5 {
                    fifth_bits[i] |= (level >> 4) << group;
                }
            }
        }
    }
}

/// The multiple of `unit`, from 0 to `top`, that is nearest to `value`.
fn steps(value: f32, unit: f32, top: u8) -> u8 {
    ((value * inverse(unit)).round() as u8).min(top)
}

/// Groups 0 to 3 have the low 6 bits of bytes 0 to 7. The others have the nibbles of bytes 8 to 11,
/// topped by the spare 2 bits of those bytes.
#[inline]
fn unpack_group(packed: &[u8], group: usize) -> (u8, u8) {
    if group < 4 {
        (packed[group] & 63, packed[group + 4] & 63)
    } else {
        let low = packed[group + 4];
        (low & 15 | packed[group - 4] >> 6 << 4, low >> 4 | packed[group] >> 6 << 4)
    }
}

fn pack_group(scale: u8, offset: u8, packed: &mut [u8], group: usize) {
    if group < 4 {
        packed[group] |= scale;
        packed[group + 4] |= offset;
    } else {
        packed[group + 4] = scale & 15 | offset << 4;
        packed[group - 4] |= scale >> 4 << 6;
        packed[group] |= offset >> 4 << 6;
    }
}

/// Q6_K, in 16 groups of 16: 128 bytes of low nibbles, 64 bytes of high bit pairs, 16 signed scales,
/// then their f16 unit. Levels count from 32.
pub struct Q6;

impl Q6 {
    const SCALES: usize = 192;
    const UNIT: usize = 208;

    /// The first byte and the shift of a group's nibbles, and those of its bit pairs.
    #[inline]
    fn locate(group: usize) -> [(usize, usize); 2] {
        let (half, group) = (group / 8, group % 8);
        [(half * 64 + group % 4 * 16, group / 4 * 4), (128 + half * 32 + group % 2 * 16, group / 2 * 2)]
    }
}

impl Block for Q6 {
    const LEN: usize = LEN;
    const BYTES: usize = Self::UNIT + 2;

    fn decode(block: &[u8], out: &mut [f32]) {
        let unit = read_f16(&block[Self::UNIT..]);
        for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let scale = unit * f32::from(block[Self::SCALES + group] as i8);
            let [(low, low_shift), (high, high_shift)] = Self::locate(group);
            let (low, high) = (&block[low..][..16], &block[high..][..16]);
            for i in 0..16 {
                let level = low[i] >> low_shift & 15 | (high[i] >> high_shift & 3) << 4;
                out[i] = scale * (f32::from(level) - 32.0);
            }
        }
    }

    fn encode(values: &[f32], block: &mut [u8]) {
        let scales: [_; 16] = array::from_fn(|group| extreme(&values[group * 16..][..16]) / -32.0);
        let unit = write_f16(extreme(&scales) / -128.0, &mut block[Self::UNIT..]);
        for (group, values) in values.chunks_exact(16).enumerate() {
            let scale = (scales[group] * inverse(unit)).round() as i8;
            block[Self::SCALES + group] = scale as u8;
            let inverse = inverse(unit * f32::from(scale));
            let [(low, low_shift), (high, high_shift)] = Self::locate(group);
            for (i, value) in values.iter().enumerate() {
                let level = ((value * inverse + 32.0).round() as u8).min(63);
                block[low + i] |= (level & 15) << low_shift;
                block[high + i] |= (level >> 4) << high_shift;
            }
        }
    }
}
