//! Activations as 8-bit levels, in blocks as long as those of the weights that they will meet.

use std::marker::PhantomData;

use bytemuck::cast;
use dacapo_gguf::BlockType;
use dacapo_graph::Shape;

use super::formats::{Format, offset_pair, with_format};
use crate::layout::tile::{GROUP, STEPS, TILE_ROWS};
use crate::simd::{LANES, Pair, Portable, Simd, Wide, vectorized};
use crate::sys::region::CACHE_LINE;

/// Where things are in a block of activations for the products of `I`, in words.
///
/// Each group has its levels, then for each run the sums to start from, which cancel what the weights'
/// centre adds. The block ends with its f32 scale and the sums that the weights' offsets multiply: an
/// f32 for a single group, or else each [`offset_pair`] as i16, negated.
pub struct Levels<I, F>(PhantomData<(I, F)>);

impl<I: Wide, F: Format> Levels<I, F> {
    /// The steps that are summed before they are scaled.
    pub const RUN: usize = if I::DOT.in_pairs { F::SHORT_RUN } else { F::SCALED };
    /// Whether the weights' levels lose their top bit, and so their centre, to become signed.
    pub const FLIPPED: bool = I::DOT.signed && F::CENTRE == 128;
    pub const CENTRED: bool = F::CENTRE > 0 && !Self::FLIPPED;
    pub const GROUP: usize = STEPS + if Self::CENTRED { STEPS / Self::RUN } else { 0 };
    pub const SCALE: usize = F::GROUPS * Self::GROUP;
    pub const SUMS: usize = Self::SCALE + 1;
    pub const WORDS: usize = Self::SUMS + if F::GROUPS == 1 { F::OFFSET as usize } else { F::PAIRS };
}

/// The words of a quantized row, or `None` if weights of this type take plain f32.
pub fn quantized_width(block_type: BlockType, shape: Shape) -> Option<usize> {
    const LINE: usize = CACHE_LINE / size_of::<u32>();
    // No instruction set has shorter runs, and so needs more room, than the portable one.
    let words =
        with_format!(block_type, F => Levels::<Pair<Portable, TILE_ROWS>, F>::WORDS, _ => return None);
    // Products walk down many rows at once. An odd number of lines spreads them over the cache's sets.
    Some(((shape.width() / block_type.block_len() * words).div_ceil(LINE) | 1) * LINE)
}

pub type Quantize<S> = fn(S, BlockType, &[f32], &mut [u32]);

pub fn quantize<S: Simd, I: Wide>(s: S, block_type: BlockType, x: &[f32], out: &mut [u32]) {
    with_format!(block_type, F => quantize_as::<S, I, F>(s, x, out), _ => unreachable!("floats take f32"))
}

fn quantize_as<S: Simd, I: Wide, F: Format>(s: S, x: &[f32], out: &mut [u32]) {
    vectorized!(s, {
        for (x, out) in x.chunks_exact(F::GROUPS * GROUP).zip(out.chunks_exact_mut(Levels::<I, F>::WORDS)) {
            let x = x.as_chunks::<LANES>().0;
            let peak = peak(s, x, I::DOT.in_pairs && F::CENTRE == 128);
            let (scale, inverse) =
                (peak * (1.0 / 127.0), s.splat(if peak > 1e-30 { 127.0 / peak } else { 0.0 }));
            out[Levels::<I, F>::SCALE] = scale.to_bits();
            let mut sums = [0; 16];
            for (group, x) in x.as_chunks::<4>().0.iter().enumerate() {
                let mut scaled = [inverse; 4];
                for i in 0..4 {
                    scaled[i] = s.mul(s.load(&x[i]), inverse);
                }
                let levels = s.round_to_bytes(scaled);
                let out = &mut out[group * Levels::<I, F>::GROUP..];
                out[..STEPS].copy_from_slice(&cast::<_, [u32; STEPS]>(levels));
                let run = Levels::<I, F>::RUN;
                if Levels::<I, F>::CENTRED {
                    let starts = if I::DOT.in_pairs {
                        starts_in_pairs(s, levels, F::CENTRE, run)
                    } else {
                        run_sums(s, levels, run).map(|sum| (sum * -i32::from(F::CENTRE)) as u32)
                    };
                    for index in 0..STEPS / run {
                        out[STEPS + index] = starts[index * run];
                    }
                }
                if F::OFFSET {
                    let (found, runs) = (run_sums(s, levels, F::SCALED), STEPS / F::SCALED);
                    for index in 0..runs {
                        sums[group * runs + index] = found[index * F::SCALED] as i16;
                    }
                }
            }
            if F::OFFSET && F::GROUPS == 1 {
                out[Levels::<I, F>::SUMS] = f32::from(sums[0]).to_bits();
            } else if F::OFFSET {
                for index in 0..F::PAIRS {
                    let [first, second] = offset_pair(index);
                    out[Levels::<I, F>::SUMS + index] = cast([-sums[first], -sums[second]]);
                }
            }
        }
    });
}

/// The value that becomes level 127. It is NaN if any is, so that products do not hide one.
#[inline(always)]
fn peak<S: Simd>(s: S, x: &[[f32; LANES]], cramped: bool) -> f32 {
    // Magnitudes order as their bits do, with NaN last.
    let mut peak = s.splat_word(0);
    for x in x {
        let x = s.load(x);
        let size = magnitude(s, x);
        peak = s.max_words(peak, size);
        if cramped {
            // Whatever the weights, two products must fit an i16 before the centre is taken off, and
            // the four of a run after. So two levels may sum to 128, and four magnitudes to 255, of
            // which rounding can use up 1 and 2.
            let two = s.add(cast(size), s.swap(cast(size), 1));
            let four = s.mul(s.add(two, s.swap(two, 4)), s.splat(127.0 / 253.0));
            peak = s.max_words(peak, s.max_words(magnitude(s, s.add(x, s.swap(x, 1))), cast(four)));
        }
    }
    for distance in [4, 2, 1] {
        peak = s.max_words(peak, cast(s.swap(cast(peak), distance)));
    }
    s.lanes(cast(peak))[0]
}

#[inline(always)]
fn magnitude<S: Simd>(s: S, x: S::Floats) -> S::Words {
    s.and(cast(x), s.splat_word(0x7fff_ffff))
}

/// For each step, the sum of its run's levels.
#[inline(always)]
fn run_sums<S: Simd>(s: S, levels: S::Words, run: usize) -> [i32; STEPS] {
    let mut sums = s.dot(s.splat_word(0), s.splat_byte(1), levels);
    if S::DOT.in_pairs {
        sums = s.pair_products(sums, s.splat_word(0x1_0001));
    }
    for distance in [1, 2, 4] {
        if distance < run {
            sums = s.add_words(sums, cast(s.swap(cast(sums), distance)));
        }
    }
    cast(sums)
}

/// For each step, its run's products with weights that are all `centre`, negated, as a pair of i16.
#[inline(always)]
fn starts_in_pairs<S: Simd>(s: S, levels: S::Words, centre: u8, run: usize) -> [u32; STEPS] {
    let mut sums = s.dot(s.splat_word(0), s.splat_byte(centre), levels);
    for distance in [1, 2, 4] {
        if distance < run {
            sums = s.add_pairs(sums, cast(s.swap(cast(sums), distance)));
        }
    }
    cast(s.add_pairs(s.xor(sums, s.splat_word(u32::MAX)), s.splat_word(0x1_0001)))
}
