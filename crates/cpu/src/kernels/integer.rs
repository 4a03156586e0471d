//! Products of quantized tiles with quantized activations.
//!
//! The kernel for one input and the one for many take the same sums in the same order, and so give the
//! same bits.

use std::ops::Range;
use std::slice::from_raw_parts;

use bytemuck::{Zeroable, cast, must_cast_slice};

use super::formats::Format;
use super::math::inlined;
use super::product::{BATCH, Operands, STREAMS};
use super::quantize::Levels;
use super::unpack::{Packed, Source, Unpacked};
use crate::region::CACHE_LINE;
use crate::simd::{Wide, eight_times, vectorized};
use crate::tile::{STEPS, TILE_ROWS};

/// How far ahead each stream of weights is fetched, in bytes.
const AHEAD: usize = 1024;
/// The groups that are unpacked at a time for many inputs.
const PANEL: usize = 8;

/// The inputs that share each load from a panel. Each takes two vectors and a pointer.
pub const fn together<S: Wide>() -> usize {
    if S::ROOMY { 8 } else { 3 }
}

pub fn multiply<S: Wide, F: Format>(s: S, operands: &Operands<'_>, items: Range<usize>) {
    if operands.inputs.len() == 1 {
        one::<S, F>(s, operands, items)
    } else if const { S::ROOMY } {
        many::<S, F, 8>(s, operands, items)
    } else {
        many::<S, F, 3>(s, operands, items)
    }
}

/// Unpacks into registers, a group of each stream in turn.
fn one<S: Wide, F: Format>(s: S, operands: &Operands<'_>, items: Range<usize>) {
    let input: &[u32] = must_cast_slice(operands.inputs[0]);
    let (block_bytes, blocks) = (F::BYTES * TILE_ROWS, input.len() / Levels::<S, F>::WORDS);
    for item in items {
        let (mut tiles, mut count) = ([&[][..]; STREAMS], 0);
        for tile in operands.tiles_of(item) {
            tiles[count] = &operands.rows(tile * TILE_ROWS, TILE_ROWS)[..blocks * block_bytes];
            count += 1;
        }
        let sums = vectorized!(s, {
            let mut sums = [[s.splat(0.0)]; STREAMS];
            for (index, x) in input.chunks_exact(Levels::<S, F>::WORDS).enumerate() {
                let mut totals = [[s.splat_word(0)]; STREAMS];
                let mut each_stream = inlined!(|group: usize| {
                    for ((tile, totals), sums) in tiles[..count].iter().zip(&mut totals).zip(&mut sums) {
                        // SAFETY: each tile was cut to as many blocks as the input has.
                        let bytes = unsafe {
                            from_raw_parts(tile.as_ptr().add(index * block_bytes), F::BYTES * TILE_ROWS)
                        };
                        step::<S, F>(s, bytes, group, x, totals, sums);
                    }
                });
                // No other input shares the cost of unpacking, so its shifts should be constants. Beside
                // looking up a codebook, they hardly count.
                if const { F::GROUPS == 8 && F::BITS > 0 } {
                    eight_times!(S, |group| each_stream(group));
                } else {
                    for group in 0..F::GROUPS {
                        each_stream(group);
                    }
                }
            }
            sums
        });
        operands.tiles_of(item).zip(sums).for_each(|(tile, sums)| operands.store(0, tile, cast(sums)));
    }
}

/// One group of a block, for one input.
#[inline(always)]
fn step<S: Wide, F: Format>(
    s: S,
    bytes: &[u8],
    group: usize,
    x: &[u32],
    totals: &mut [S::Words; 1],
    sums: &mut [S::Floats; 1],
) {
    let weights = Packed::<S, F>::new(s, bytes);
    // Q8_0 is best left to the processor's own fetching: on Zen 3, hints cost SmolLM2 a quarter of its speed.
    if F::BITS < 8 {
        fetch_ahead::<S, F>(s, bytes, group, AHEAD);
    }
    let mut own = if group == 0 { [s.splat_word(0)] } else { *totals };
    add_group::<S, F, 1>(s, weights, group, [x], &mut own);
    if group + 1 == F::GROUPS {
        add_block::<S, F, 1>(s, weights, [x], own, sums);
    } else {
        *totals = own;
    }
}

#[inline(always)]
fn fetch_ahead<S: Wide, F: Format>(s: S, block: &[u8], group: usize, ahead: usize) {
    let share = F::BYTES * TILE_ROWS / F::GROUPS;
    for line in 0..share.div_ceil(CACHE_LINE) {
        s.prefetch(block.as_ptr().wrapping_add(ahead + group * share + line * CACHE_LINE));
    }
}

/// Unpacks a panel into the first-level cache, and passes all inputs by it.
fn many<S: Wide, F: Format, const TOGETHER: usize>(s: S, operands: &Operands<'_>, items: Range<usize>) {
    let (block_bytes, panel_blocks) = (F::BYTES * TILE_ROWS, PANEL / F::GROUPS);
    let mut panel = [Unpacked::zero(s); PANEL];
    let mut sums: [S::Floats; BATCH] = Zeroable::zeroed();
    let sums = &mut sums[..operands.inputs.len()];
    for tile in items {
        // Each input's results go to a line of their own, too far apart for the processor to guess.
        (0..sums.len()).for_each(|input| s.prefetch(operands.destination(input, tile)));
        for (index, bytes) in
            operands.rows(tile * TILE_ROWS, TILE_ROWS).chunks(panel_blocks * block_bytes).enumerate()
        {
            let panel = &mut panel[..bytes.len() / block_bytes * F::GROUPS];
            unpack::<S, F>(s, bytes, panel);
            let start = index * panel_blocks * Levels::<S, F>::WORDS;
            let (inputs, rest) = operands.inputs.as_chunks::<TOGETHER>();
            let (together, alone) = sums.as_chunks_mut::<TOGETHER>();
            pass::<S, F, TOGETHER>(s, panel, inputs, start, together);
            pass::<S, F, 1>(s, panel, rest.as_chunks().0, start, alone.as_chunks_mut().0);
        }
        for (input, sums) in sums.iter_mut().enumerate() {
            operands.store(input, tile, cast(std::mem::replace(sums, Zeroable::zeroed())));
        }
    }
}

fn unpack<S: Wide, F: Format>(s: S, bytes: &[u8], panel: &mut [Unpacked<S>]) {
    vectorized!(s, {
        for (bytes, panel) in bytes.chunks_exact(F::BYTES * TILE_ROWS).zip(panel.chunks_exact_mut(F::GROUPS))
        {
            for (group, unpacked) in panel.iter_mut().enumerate() {
                fetch_ahead::<S, F>(s, bytes, group, PANEL / F::GROUPS * F::BYTES * TILE_ROWS);
                unpacked.fill(Packed::<S, F>::new(s, bytes), group);
            }
        }
    });
}

/// Adds the products of a panel with the inputs' blocks from word `start` on.
fn pass<S: Wide, F: Format, const N: usize>(
    s: S,
    panel: &[Unpacked<S>],
    inputs: &[[&[f32]; N]],
    start: usize,
    sums: &mut [[S::Floats; N]],
) {
    vectorized!(s, {
        let blocks = panel.len() / F::GROUPS;
        for (index, sums) in sums.iter_mut().enumerate() {
            let (inputs, following) = (&inputs[index], inputs.get(index + 1).unwrap_or(&inputs[index]));
            // A batch has more inputs than the processor can follow by itself.
            for input in following {
                let first = input.as_ptr().wrapping_add(start).cast::<u8>();
                for line in 0..(PANEL / F::GROUPS * Levels::<S, F>::WORDS * 4).div_ceil(CACHE_LINE) {
                    s.prefetch(first.wrapping_add(line * CACHE_LINE));
                }
            }
            let mut x: [&[u32]; N] = [&[]; N];
            for (x, input) in x.iter_mut().zip(inputs) {
                *x = must_cast_slice(&input[start..][..blocks * Levels::<S, F>::WORDS]);
            }
            for index in 0..blocks {
                let (weights, mut x) = (&panel[index * F::GROUPS..][..F::GROUPS], x);
                for x in &mut x {
                    // SAFETY: each input was just cut to as many blocks as the panel has.
                    *x = unsafe {
                        from_raw_parts(x.as_ptr().add(index * Levels::<S, F>::WORDS), Levels::<S, F>::WORDS)
                    };
                }
                let mut totals = [s.splat_word(0); N];
                for group in 0..F::GROUPS {
                    add_group::<S, F, N>(s, weights, group, x, &mut totals);
                }
                add_block::<S, F, N>(s, weights, x, totals, sums);
            }
        }
    });
}

/// Adds a group's products with each input's block `x` to the totals, which are [`float_totals`] or i32.
#[inline(always)]
fn add_group<S: Wide, F: Format, const N: usize>(
    s: S,
    weights: impl Source<S>,
    group: usize,
    x: [&[u32]; N],
    totals: &mut [S::Words; N],
) {
    let (start, run) = (group * Levels::<S, F>::GROUP, Levels::<S, F>::RUN);
    let mut partial = [s.splat_word(0); N];
    eight_times!(S, |step| {
        let levels = weights.levels(group, step);
        for input in 0..N {
            if step.is_multiple_of(run) {
                let first = if Levels::<S, F>::CENTRED { x[input][start + STEPS + step / run] } else { 0 };
                partial[input] = s.splat_word(first);
            }
            partial[input] = s.pin(s.dot(partial[input], levels, s.splat_word(x[input][start + step])));
        }
        if (step + 1).is_multiple_of(run) {
            add_run::<S, F, N>(s, weights, (group, step), partial, totals);
        }
    });
}

/// Runs that are summed in 32 bits are scaled as floats, which is faster than multiplying i32.
const fn float_totals<S: Wide, F: Format>() -> bool {
    F::GROUPS > 1 && !S::DOT.in_pairs
}

#[inline(always)]
fn add_run<S: Wide, F: Format, const N: usize>(
    s: S,
    weights: impl Source<S>,
    (group, step): (usize, usize),
    partial: [S::Words; N],
    totals: &mut [S::Words; N],
) {
    let scale = if F::GROUPS > 1 { weights.scale(group, step) } else { s.splat_word(0x1_0001) };
    for (total, partial) in totals.iter_mut().zip(partial) {
        *total = if const { S::DOT.in_pairs } {
            s.add_words(*total, s.pair_products(partial, scale))
        } else if const { float_totals::<S, F>() } {
            cast(s.mul_add(s.to_floats(partial), cast(scale), cast(*total)))
        } else {
            partial
        };
    }
}

/// Adds a whole block's totals to the sums.
#[inline(always)]
fn add_block<S: Wide, F: Format, const N: usize>(
    s: S,
    weights: impl Source<S>,
    x: [&[u32]; N],
    totals: [S::Words; N],
    sums: &mut [S::Floats; N],
) {
    for input in 0..N {
        let (scale, level_sums) = (x[input][Levels::<S, F>::SCALE], &x[input][Levels::<S, F>::SUMS..]);
        let total =
            if const { float_totals::<S, F>() } { cast(totals[input]) } else { s.to_floats(totals[input]) };
        let mut value = s.mul(total, weights.unit(0));
        if F::OFFSET && F::GROUPS == 1 {
            value = s.mul_add(weights.unit(1), s.splat(f32::from_bits(level_sums[0])), value);
        } else if F::OFFSET {
            let mut taken = s.splat_word(0);
            for (pair, &level_sums) in level_sums[..F::PAIRS].iter().enumerate() {
                taken = s.add_words(taken, s.pair_products(weights.offsets(pair), s.splat_word(level_sums)));
            }
            value = s.mul_add(weights.unit(1), s.to_floats(taken), value);
        }
        sums[input] = s.mul_add(value, s.splat(f32::from_bits(scale)), sums[input]);
    }
}
