//! The resident layout of a quantized matrix: tiles of 16 rows, interleaved so that a lane owns a row.
//!
//! A tile's block holds each field of the stored block for all 16 rows side by side: the f16 units,
//! the 32-bit words of scales, then the words of each group's levels. It is as large as the 16 blocks
//! that it replaces, is read from front to back, needs no horizontal sums, and serves any batch.
//!
//! A group is 32 columns, in eight steps of four bytes. Levels of `bits` bits take `bits` words: the
//! first steps are the low bits of those words' bytes, and the others are spread over the high bits.

use crate::simd::{WIDE_LANES, Wide};

pub const TILE_ROWS: usize = WIDE_LANES;
pub const GROUP: usize = 32;
pub const STEPS: usize = 8;

/// Part of a step's levels: the bits `mask` of each byte are kept in `word`, `shift` bits higher.
struct Part {
    word: usize,
    shift: usize,
    mask: u8,
}

/// Where the steps from `bits` on are. The parts are read without their masks, which saves
/// instructions: packing allows for whatever else the shifts bring along.
#[inline(always)]
const fn parts(bits: usize, step: usize) -> &'static [Part] {
    macro_rules! parts {
        ($(($word:literal, $shift:literal, $mask:literal)),*) => {
            &[$(Part { word: $word, shift: $shift, mask: $mask }),*]
        };
    }
    match (bits, step) {
        (2, 2) => parts![(0, 2, 0x03)],
        (2, 3) => parts![(1, 2, 0x03)],
        (2, 4) => parts![(0, 4, 0x03)],
        (2, 5) => parts![(1, 4, 0x03)],
        (2, 6) => parts![(0, 6, 0x03)],
        (2, _) => parts![(1, 6, 0x03)],
        (3, 3) => parts![(0, 3, 0x07)],
        (3, 4) => parts![(1, 3, 0x07)],
        (3, 5) => parts![(2, 3, 0x07)],
        (3, 6) => parts![(0, 6, 0x03), (1, 4, 0x04)],
        (3, _) => parts![(2, 6, 0x03), (1, 5, 0x04)],
        (4, 4) => parts![(0, 4, 0x0f)],
        (4, 5) => parts![(1, 4, 0x0f)],
        (4, 6) => parts![(2, 4, 0x0f)],
        (4, _) => parts![(3, 4, 0x0f)],
        (5, 5) => parts![(0, 5, 0x07), (1, 2, 0x18)],
        (5, 6) => parts![(2, 5, 0x07), (3, 2, 0x18)],
        (5, _) => parts![(4, 5, 0x07), (1, 4, 0x08), (3, 3, 0x10)],
        (_, 6) => parts![(0, 6, 0x03), (1, 4, 0x0c), (2, 2, 0x30)],
        (_, _) => parts![(3, 6, 0x03), (4, 4, 0x0c), (5, 2, 0x30)],
    }
}

/// A step's levels as unsigned bytes. `word` gives the words of its group.
#[inline(always)]
pub fn unpack_levels<S: Wide>(s: S, bits: usize, step: usize, word: impl Fn(usize) -> S::Words) -> S::Words {
    let mut levels = s.splat_word(0);
    if step < bits {
        levels = word(step);
    } else {
        for part in parts(bits, step) {
            levels = s.xor(levels, s.shift_right(word(part.word), part.shift));
        }
    }
    s.and(levels, s.splat_byte(u8::MAX >> (8 - bits)))
}

/// Packs a group's steps into the first `bits` of them.
#[inline(always)]
pub fn pack_levels<S: Wide>(s: S, bits: usize, steps: &mut [S::Words; STEPS]) {
    for step in bits..STEPS {
        let missing = s.xor(steps[step], unpack_levels(s, bits, step, |word| steps[word]));
        for &Part { word, shift, mask } in parts(bits, step) {
            steps[word] = s.xor(steps[word], s.shift_left(s.and(missing, s.splat_byte(mask)), shift));
        }
    }
}
