//! Quantizes activations to 8 bits: `level = round(127 * x / peak)`, with one `peak` for each block.
//!
//! The blocks are as long as those of the weights that the activations will be multiplied by.

use std::marker::PhantomData;

use bytemuck::cast;
use dacapo_gguf::BlockType;
use dacapo_graph::Shape;

use super::formats::{Format, offset_pair, with_format};
use crate::layout::tile::{GROUP, STEPS, TILE_ROWS};
use crate::simd::{LANES, Pair, Portable, Simd, Wide, vectorized};
use crate::sys::region::CACHE_LINE;

/// The layout, in words, of a block of activations for weights of format `F` and the dot product of `I`.
///
/// Each group has its levels, and then the initial value of each run's accumulator, which cancels the weights' zero
/// point. The block ends with its f32 scale and the sums of levels that the weights' offsets multiply: an f32 for a
/// single group, or else each [`offset_pair`] as negated i16.
pub struct Activations<I, F>(PhantomData<(I, F)>);

impl<I: Wide, F: Format> Activations<I, F> {
    /// A run: the number of steps that are summed before they are scaled.
    pub const RUN: usize = if I::DOT.in_pairs { F::I16_RUN } else { F::STEPS_PER_SCALE };
    /// Whether the weights' top bits are flipped to make them signed, which also removes their zero point.
    pub const FLIPPED: bool = I::DOT.signed && F::ZERO_POINT == 128;
    pub const HAS_ZERO_POINT: bool = F::ZERO_POINT > 0 && !Self::FLIPPED;
    pub const GROUP: usize = STEPS + if Self::HAS_ZERO_POINT { STEPS / Self::RUN } else { 0 };
    pub const SCALE: usize = F::GROUPS * Self::GROUP;
    pub const SUMS: usize = Self::SCALE + 1;
    pub const WORDS: usize = Self::SUMS + if F::GROUPS == 1 { F::OFFSET as usize } else { F::PAIRS };
}

/// The words of a quantized row, or `None` if weights of this type take plain f32.
pub fn quantized_width(block_type: BlockType, shape: Shape) -> Option<usize> {
    const LINE: usize = CACHE_LINE / size_of::<u32>();
    // The portable set has the shortest runs, so it needs the most room.
    let words = with_format!(block_type, F => Activations::<Pair<Portable, TILE_ROWS>, F>::WORDS, float => return None);
    // GEMM reads many rows at once. An odd number of cache lines in each spreads them over the cache's sets.
    Some(((shape.width() / block_type.block_len() * words).div_ceil(LINE) | 1) * LINE)
}

pub type Quantize<S> = fn(S, BlockType, &[f32], &mut [u32]);

pub fn quantize<S: Simd, I: Wide>(s: S, block_type: BlockType, x: &[f32], out: &mut [u32]) {
    with_format!(block_type, F => quantize_as::<S, I, F>(s, x, out), float => unreachable!("floats take f32"))
}

fn quantize_as<S: Simd, I: Wide, F: Format>(s: S, x: &[f32], out: &mut [u32]) {
    vectorized!(s, {
        for (x, out) in
            x.chunks_exact(F::GROUPS * GROUP).zip(out.chunks_exact_mut(Activations::<I, F>::WORDS))
        {
            let x = x.as_chunks::<LANES>().0;
            let peak = peak(s, x, I::DOT.in_pairs && F::ZERO_POINT == 128);
            let (scale, inverse) =
                (peak * (1.0 / 127.0), s.splat(if peak > 1e-30 { 127.0 / peak } else { 0.0 }));
            out[Activations::<I, F>::SCALE] = scale.to_bits();
            let mut sums = [0; 16];
            for (group, x) in x.as_chunks::<4>().0.iter().enumerate() {
                let mut scaled = [inverse; 4];
                for i in 0..4 {
                    scaled[i] = s.mul(s.load(&x[i]), inverse);
                }
                let levels = s.round_to_bytes(scaled);
                let out = &mut out[group * Activations::<I, F>::GROUP..];
                out[..STEPS].copy_from_slice(&cast::<_, [u32; STEPS]>(levels));
                let run = Activations::<I, F>::RUN;
                if Activations::<I, F>::HAS_ZERO_POINT {
                    let starts = if I::DOT.in_pairs {
                        starts_in_pairs(s, levels, F::ZERO_POINT, run)
                    } else {
                        run_sums(s, levels, run).map(|sum| (sum * -i32::from(F::ZERO_POINT)) as u32)
                    };
                    for index in 0..STEPS / run {
                        out[STEPS + index] = starts[index * run];
                    }
                }
                if F::OFFSET {
                    let (found, runs) = (run_sums(s, levels, F::STEPS_PER_SCALE), STEPS / F::STEPS_PER_SCALE);
                    for index in 0..runs {
                        sums[group * runs + index] = found[index * F::STEPS_PER_SCALE] as i16;
                    }
                }
            }
            if F::OFFSET && F::GROUPS == 1 {
                out[Activations::<I, F>::SUMS] = f32::from(sums[0]).to_bits();
            } else if F::OFFSET {
                for index in 0..F::PAIRS {
                    let [first, second] = offset_pair(index);
                    out[Activations::<I, F>::SUMS + index] = cast([-sums[first], -sums[second]]);
                }
            }
        }
    });
}

/// The magnitude that becomes level 127. It is NaN if any value is, so that a GEMM does not hide a NaN.
#[inline(always)]
fn peak<S: Simd>(s: S, x: &[[f32; LANES]], limit_for_i16: bool) -> f32 {
    // Magnitudes order as their bits do, with NaN last.
    let mut peak = s.splat_word(0);
    for x in x {
        let x = s.load(x);
        let size = magnitude(s, x);
        peak = s.max_words(peak, size);
        if limit_for_i16 {
            // With 16-bit accumulators and any 8-bit weights, two products must fit an i16 before the zero point is
            // subtracted, and the four of a run must fit after it. So two adjacent levels may sum to at most 128,
            // and four magnitudes to 255. Rounding can add 1 and 2 to these.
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

/// For each step, its run's products with weights that are all `zero_point`, negated, as a pair of i16.
#[inline(always)]
fn starts_in_pairs<S: Simd>(s: S, levels: S::Words, zero_point: u8, run: usize) -> [u32; STEPS] {
    let mut sums = s.dot(s.splat_word(0), s.splat_byte(zero_point), levels);
    for distance in [1, 2, 4] {
        if distance < run {
            sums = s.add_pairs(sums, cast(s.swap(cast(sums), distance)));
        }
    }
    cast(s.add_pairs(s.xor(sums, s.splat_word(u32::MAX)), s.splat_word(0x1_0001)))
}
