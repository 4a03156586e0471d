//! Activations as 8-bit levels, in blocks as long as those of the weights that they will meet.

use std::marker::PhantomData;

use bytemuck::cast;
use dacapo_gguf::BlockType;
use dacapo_graph::Shape;

use super::formats::{Format, OFFSET_PAIRS, with_format};
use crate::region::CACHE_LINE;
use crate::simd::{LANES, Simd, vectorized};
use crate::tile::{GROUP, STEPS};

/// Where things are in a block of activations, in words.
///
/// Each group has its levels, then for each run the excess that the weights' centre adds to its
/// products. The block ends with its f32 scale and the sums that the weights' offsets multiply: an
/// f32 for a single group, or else [`OFFSET_PAIRS`] of i16, negated.
pub struct Levels<F>(PhantomData<F>);

impl<F: Format> Levels<F> {
    pub const GROUP: usize = STEPS + if F::CENTRE > 0 { STEPS / F::RUN } else { 0 };
    pub const SCALE: usize = F::GROUPS * Self::GROUP;
    pub const SUMS: usize = Self::SCALE + 1;
    pub const WORDS: usize = Self::SUMS + if F::OFFSET { F::GROUPS.div_ceil(2) } else { 0 };
}

/// The words of a quantized row, or `None` if weights of this type take plain f32.
pub fn quantized_width(block_type: BlockType, shape: Shape) -> Option<usize> {
    const LINE: usize = CACHE_LINE / size_of::<u32>();
    let words = with_format!(block_type, F => Levels::<F>::WORDS, _ => return None);
    // Products walk down many rows at once. An odd number of lines spreads them over the cache's sets.
    Some(((shape.width() / block_type.block_len() * words).div_ceil(LINE) | 1) * LINE)
}

pub fn quantize<S: Simd>(s: S, block_type: BlockType, x: &[f32], out: &mut [u32]) {
    with_format!(block_type, F => quantize_as::<S, F>(s, x, out), _ => unreachable!("floats take f32"))
}

fn quantize_as<S: Simd, F: Format>(s: S, x: &[f32], out: &mut [u32]) {
    vectorized!(s, {
        for (x, out) in x.chunks_exact(F::GROUPS * GROUP).zip(out.chunks_exact_mut(Levels::<F>::WORDS)) {
            let x = x.as_chunks::<LANES>().0;
            let peak = peak::<S, F>(s, x);
            let (scale, inverse) =
                (peak * (1.0 / 127.0), s.splat(if peak > 1e-30 { 127.0 / peak } else { 0.0 }));
            out[Levels::<F>::SCALE] = scale.to_bits();
            let mut sums = [0; 8];
            for (group, x) in x.as_chunks::<4>().0.iter().enumerate() {
                let mut scaled = [inverse; 4];
                for i in 0..4 {
                    scaled[i] = s.mul(s.load(&x[i]), inverse);
                }
                let levels = s.round_to_bytes(scaled);
                let out = &mut out[group * Levels::<F>::GROUP..];
                out[..STEPS].copy_from_slice(&cast::<_, [u32; STEPS]>(levels));
                if F::CENTRE > 0 {
                    let excess = run_sums(s, levels, F::CENTRE, F::RUN);
                    for run in 0..STEPS / F::RUN {
                        out[STEPS + run] = excess[run * F::RUN];
                    }
                }
                if F::OFFSET {
                    let [even, odd]: [i16; 2] = cast(run_sums(s, levels, 1, STEPS)[0]);
                    sums[group] = even + odd;
                }
            }
            if F::OFFSET && F::GROUPS == 1 {
                out[Levels::<F>::SUMS] = f32::from(sums[0]).to_bits();
            } else if F::OFFSET {
                for (index, [first, second]) in OFFSET_PAIRS.into_iter().enumerate() {
                    out[Levels::<F>::SUMS + index] = cast([-sums[first], -sums[second]]);
                }
            }
        }
    });
}

/// The value that becomes level 127. It is NaN if any is, so that products do not hide one.
#[inline(always)]
fn peak<S: Simd, F: Format>(s: S, x: &[[f32; LANES]]) -> f32 {
    // Magnitudes order as their bits do, with NaN last.
    let mut peak = s.splat_word(0);
    for x in x {
        let x = s.load(x);
        let size = magnitude(s, x);
        peak = s.max_words(peak, size);
        if F::CENTRE == 128 {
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

/// For each step, its run's products with weights that are all `level`, as a pair of i16.
#[inline(always)]
fn run_sums<S: Simd>(s: S, levels: S::Words, level: u8, run: usize) -> [u32; STEPS] {
    let mut sums = s.byte_products(s.splat_byte(level), levels);
    for distance in [1, 2, 4] {
        if distance < run {
            sums = s.add_pairs(sums, cast(s.swap(cast(sums), distance)));
        }
    }
    cast(sums)
}
