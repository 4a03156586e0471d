//! K-quants: blocks of 256 weights in groups, whose own scales are quantized against an f16 one.

use super::{Block, Scheme, UnpackedBlock, read_f16, write_f16};

const LEN: usize = 256;

/// Q4_K and Q5_K, in 8 groups of 32: the f16 units of the scales and of the offsets, 12 bytes of
/// 6-bit scales and offsets, 32 bytes of fifth bits (bit `g` for group `g`) if there are any, then
/// 32 bytes of nibbles for each pair of groups.
pub struct Offset<const BITS: usize>;

impl<const BITS: usize> Block for Offset<BITS> {
    const LEN: usize = LEN;
    const BYTES: usize = 16 + LEN * BITS / 8;
    const SCHEME: Option<Scheme> =
        Some(Scheme { group: 32, levels: 0..=(1 << BITS) - 1, scales: 0..=63, has_offsets: true });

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

    fn pack(parts: &UnpackedBlock, block: &mut [u8]) {
        write_f16(parts.unit, block);
        write_f16(parts.offset_unit, &mut block[2..]);
        let (head, levels) = block.split_at_mut(16);
        let (fifth_bits, nibbles) = levels.split_at_mut((BITS - 4) * 32);
        for (group, levels) in parts.levels.as_chunks::<32>().0.iter().enumerate() {
            pack_group(parts.scales[group] as u8, parts.offsets[group] as u8, &mut head[4..], group);
            for (i, level) in levels.map(i8::cast_unsigned).into_iter().enumerate() {
                nibbles[group / 2 * 32 + i] |= (level & 15) << (group % 2 * 4);
                if BITS == 5 {
                    fifth_bits[i] |= (level >> 4) << group;
                }
            }
        }
    }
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
    const SCHEME: Option<Scheme> =
        Some(Scheme { group: 16, levels: -32..=31, scales: -128..=127, has_offsets: false });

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

    fn pack(parts: &UnpackedBlock, block: &mut [u8]) {
        write_f16(parts.unit, &mut block[Self::UNIT..]);
        for (group, levels) in parts.levels.as_chunks::<16>().0.iter().enumerate() {
            block[Self::SCALES + group] = parts.scales[group] as u8;
            let [(low, low_shift), (high, high_shift)] = Self::locate(group);
            for (i, level) in levels.map(|level| (level + 32) as u8).into_iter().enumerate() {
                block[low + i] |= (level & 15) << low_shift;
                block[high + i] |= (level >> 4) << high_shift;
            }
        }
    }
}

/// The first of 64 bytes and the shift at which a group of 16 has its bit pairs.
#[inline]
fn locate_pairs(group: usize) -> (usize, usize) {
    (group / 8 * 32 + group % 2 * 16, group % 8 / 2 * 2)
}

/// Q2_K, in 16 groups of 16: a byte for each with its scale and, above that, its offset; 64 bytes of bit
/// pairs; then the f16 units of the scales and of the offsets.
pub struct Q2;

impl Block for Q2 {
    const LEN: usize = LEN;
    const BYTES: usize = 84;
    const SCHEME: Option<Scheme> =
        Some(Scheme { group: 16, levels: 0..=3, scales: 0..=15, has_offsets: true });

    fn decode(block: &[u8], out: &mut [f32]) {
        let (scale_unit, offset_unit) = (read_f16(&block[80..]), read_f16(&block[82..]));
        for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let (scale, offset) =
                (scale_unit * f32::from(block[group] & 15), offset_unit * f32::from(block[group] >> 4));
            let (first, shift) = locate_pairs(group);
            for (out, pairs) in out.iter_mut().zip(&block[16 + first..][..16]) {
                *out = scale * f32::from(pairs >> shift & 3) - offset;
            }
        }
    }

    fn pack(parts: &UnpackedBlock, block: &mut [u8]) {
        write_f16(parts.unit, &mut block[80..]);
        write_f16(parts.offset_unit, &mut block[82..]);
        for (group, levels) in parts.levels.as_chunks::<16>().0.iter().enumerate() {
            block[group] = parts.scales[group] as u8 | (parts.offsets[group] as u8) << 4;
            let (first, shift) = locate_pairs(group);
            for (pairs, &level) in block[16 + first..].iter_mut().zip(levels) {
                *pairs |= (level as u8) << shift;
            }
        }
    }
}

/// Q3_K, in 16 groups of 16: 32 bytes of third bits, 64 bytes of bit pairs, the scales' low nibbles and high
/// bit pairs, then their f16 unit. Levels count from 4, and scales from 32.
pub struct Q3;

impl Q3 {
    const UNIT: usize = 108;

    /// The byte and the shift of a scale's nibble, and those of its bit pair.
    #[inline]
    fn locate_scale(group: usize) -> [(usize, usize); 2] {
        [(96 + group % 8, group / 8 * 4), (104 + group % 4, group / 4 * 2)]
    }
}

impl Block for Q3 {
    const LEN: usize = LEN;
    const BYTES: usize = Self::UNIT + 2;
    const SCHEME: Option<Scheme> =
        Some(Scheme { group: 16, levels: -4..=3, scales: -32..=31, has_offsets: false });

    fn decode(block: &[u8], out: &mut [f32]) {
        let unit = read_f16(&block[Self::UNIT..]);
        for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let [(low, low_shift), (high, high_shift)] = Self::locate_scale(group);
            let scale = block[low] >> low_shift & 15 | (block[high] >> high_shift & 3) << 4;
            let (scale, (first, shift)) = (unit * (f32::from(scale) - 32.0), locate_pairs(group));
            let (thirds, pairs) = (&block[group % 2 * 16..][..16], &block[32 + first..][..16]);
            for i in 0..16 {
                let level = pairs[i] >> shift & 3 | (thirds[i] >> (group / 2) & 1) << 2;
                out[i] = scale * (f32::from(level) - 4.0);
            }
        }
    }

    fn pack(parts: &UnpackedBlock, block: &mut [u8]) {
        write_f16(parts.unit, &mut block[Self::UNIT..]);
        for (group, levels) in parts.levels.as_chunks::<16>().0.iter().enumerate() {
            let [(low, low_shift), (high, high_shift)] = Self::locate_scale(group);
            let (scale, (first, shift)) = ((parts.scales[group] + 32) as u8, locate_pairs(group));
            block[low] |= (scale & 15) << low_shift;
            block[high] |= (scale >> 4) << high_shift;
            for (i, level) in levels.map(|level| (level + 4) as u8).into_iter().enumerate() {
                block[32 + first + i] |= (level & 3) << shift;
                block[group % 2 * 16 + i] |= (level >> 2) << (group / 2);
            }
        }
    }
}
