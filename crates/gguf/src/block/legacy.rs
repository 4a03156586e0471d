//! Blocks of 32 weights that share one f16 scale.

use super::{Block, Scheme, UnpackedBlock, extreme, inverse, range, read_f16, write_f16};

const LEN: usize = 32;

/// Q8_0: the scale, then 32 signed bytes.
pub struct Q8;

impl Block for Q8 {
    const LEN: usize = LEN;
    const BYTES: usize = 2 + LEN;

    fn decode(block: &[u8], out: &mut [f32]) {
        let scale = read_f16(block);
        for (out, &level) in out.iter_mut().zip(&block[2..]) {
            *out = scale * f32::from(level as i8);
        }
    }

    fn encode(values: &[f32], block: &mut [u8]) {
        let scale = extreme(values).abs() / 127.0;
        write_f16(scale, block);
        let inverse = inverse(scale);
        for (level, value) in block[2..].iter_mut().zip(values) {
            *level = (value * inverse).round() as i8 as u8;
        }
    }
}

/// Q4_0 and Q5_0: the scale, then levels that count from the middle of their range.
pub struct Centred<const BITS: usize>;

impl<const BITS: usize> Centred<BITS> {
    const MIDDLE: f32 = (1 << (BITS - 1)) as f32;
}

impl<const BITS: usize> Block for Centred<BITS> {
    const LEN: usize = LEN;
    const BYTES: usize = 2 + LEN * BITS / 8;
    const SCHEME: Option<Scheme> = Some(Scheme {
        group: LEN,
        levels: -(1 << (BITS - 1))..=(1 << (BITS - 1)) - 1,
        scales: 1..=1,
        has_offsets: false,
    });

    fn decode(block: &[u8], out: &mut [f32]) {
        let scale = read_f16(block);
        for (out, level) in out.iter_mut().zip(unpack::<BITS>(&block[2..])) {
            *out = scale * (f32::from(level) - Self::MIDDLE);
        }
    }

    fn encode(values: &[f32], block: &mut [u8]) {
        let scale = extreme(values) / -Self::MIDDLE;
        write_f16(scale, block);
        let inverse = inverse(scale);
        pack::<BITS>(values.iter().map(|value| value * inverse + (Self::MIDDLE + 0.5)), &mut block[2..]);
    }

    fn pack(parts: &UnpackedBlock, block: &mut [u8]) {
        write_f16(parts.unit, block);
        pack::<BITS>(
            parts.levels[..LEN].iter().map(|&level| f32::from(level) + Self::MIDDLE),
            &mut block[2..],
        );
    }
}

/// Q4_1 and Q5_1: the scale, the f16 minimum, then levels that count from it.
pub struct Offset<const BITS: usize>;

impl<const BITS: usize> Block for Offset<BITS> {
    const LEN: usize = LEN;
    const BYTES: usize = 4 + LEN * BITS / 8;
    const SCHEME: Option<Scheme> =
        Some(Scheme { group: LEN, levels: 0..=(1 << BITS) - 1, scales: 1..=1, has_offsets: true });

    fn decode(block: &[u8], out: &mut [f32]) {
        let (scale, minimum) = (read_f16(block), read_f16(&block[2..]));
        for (out, level) in out.iter_mut().zip(unpack::<BITS>(&block[4..])) {
            *out = scale * f32::from(level) + minimum;
        }
    }

    fn encode(values: &[f32], block: &mut [u8]) {
        let (minimum, maximum) = range(values);
        let scale = (maximum - minimum) / ((1 << BITS) - 1) as f32;
        write_f16(scale, block);
        write_f16(minimum, &mut block[2..]);
        let inverse = inverse(scale);
        pack::<BITS>(values.iter().map(|value| (value - minimum) * inverse + 0.5), &mut block[4..]);
    }

    fn pack(parts: &UnpackedBlock, block: &mut [u8]) {
        write_f16(parts.unit, block);
        write_f16(-parts.offset_unit, &mut block[2..]);
        pack::<BITS>(parts.levels[..LEN].iter().map(|&level| f32::from(level)), &mut block[4..]);
    }
}

/// Byte `i` of the last 16 holds levels `i` and `i + 16`. Fifth bits come before them, in order.
#[inline]
fn unpack<const BITS: usize>(packed: &[u8]) -> [u8; LEN] {
    let (fifth_bits, nibbles) = packed.split_at((BITS - 4) * 4);
    let mut levels = [0; LEN];
    for (i, byte) in nibbles[..16].iter().enumerate() {
        (levels[i], levels[i + 16]) = (byte & 15, byte >> 4);
    }
    for (levels, byte) in levels.chunks_exact_mut(8).zip(fifth_bits) {
        for (bit, level) in levels.iter_mut().enumerate() {
            *level |= (byte >> bit & 1) << 4;
        }
    }
    levels
}

/// Rounds `levels` down.
fn pack<const BITS: usize>(levels: impl Iterator<Item = f32>, packed: &mut [u8]) {
    let (fifth_bits, nibbles) = packed.split_at_mut((BITS - 4) * 4);
    for (i, level) in levels.enumerate() {
        let level = (level as u8).min((1 << BITS) - 1);
        nibbles[i % 16] |= (level & 15) << (i / 16 * 4);
        if BITS == 5 {
            fifth_bits[i / 8] |= (level >> 4) << (i % 8);
        }
    }
}
