//! Products of quantized tiles with quantized activations.
//!
//! Sums within a block are exact integers and blocks are added in order, so the kernel for one input
//! and the one for many give the same bits.

use std::array::from_fn;
use std::ops::Range;
use std::slice::from_raw_parts;

use bytemuck::must_cast_slice;

use super::formats::{Format, OFFSET_PAIRS};
use super::product::{BATCH, Operands, STREAMS};
use super::quantize::Levels;
use super::unpack::{Packed, Source, Unpacked};
use crate::region::CACHE_LINE;
use crate::simd::{Column, Simd, eight_times, vectorized};
use crate::tile::{STEPS, TILE_ROWS};

/// How far ahead each stream of weights is fetched, in bytes.
const AHEAD: usize = 1024;
/// The groups that are unpacked at a time for many inputs.
const PANEL: usize = 8;
/// The inputs that share each load from a panel. Their sums and operands fill 16 registers.
pub const TOGETHER: usize = 3;

type Totals<S> = [<S as Simd>::Words; 2];

pub fn multiply<S: Simd, F: Format>(s: S, operands: &Operands<'_>, items: Range<usize>) {
    if operands.inputs.len() == 1 {
        one::<S, F>(s, operands, items)
    } else {
        many::<S, F>(s, operands, items)
    }
}

/// Unpacks into registers, a group of each stream in turn.
fn one<S: Simd, F: Format>(s: S, operands: &Operands<'_>, items: Range<usize>) {
    let input: &[u32] = must_cast_slice(operands.inputs[0]);
    let (block_bytes, blocks) = (F::BYTES * TILE_ROWS, input.len() / Levels::<F>::WORDS);
    for item in items {
        let (mut tiles, mut count) = ([&[][..]; STREAMS], 0);
        for tile in operands.tiles_of(item) {
            tiles[count] = &operands.rows(tile * TILE_ROWS, TILE_ROWS)[..blocks * block_bytes];
            count += 1;
        }
        let sums = vectorized!(s, {
            let mut sums = [[[s.splat(0.0); 2]]; STREAMS];
            for (index, x) in input.chunks_exact(Levels::<F>::WORDS).enumerate() {
                let mut totals = [[[s.splat_word(0); 2]]; STREAMS];
                // No other input shares the cost of unpacking, so its shifts should be constants.
                eight_times!(S, |group| if group < F::GROUPS {
                    for ((tile, totals), sums) in tiles[..count].iter().zip(&mut totals).zip(&mut sums) {
                        // SAFETY: each tile was cut to as many blocks as the input has.
                        let bytes = unsafe {
                            from_raw_parts(tile.as_ptr().add(index * block_bytes), F::BYTES * TILE_ROWS)
                        };
                        step::<S, F>(s, bytes, group, x, totals, sums);
                    }
                });
            }
            sums
        });
        operands
            .tiles_of(item)
            .zip(sums)
            .for_each(|(tile, sums)| operands.store(0, tile, bytemuck::cast(sums)));
    }
}

/// One group of a block, for one input.
#[inline(always)]
fn step<S: Simd, F: Format>(
    s: S,
    bytes: &[u8],
    group: usize,
    x: &[u32],
    totals: &mut [Totals<S>; 1],
    sums: &mut [Column<S>; 1],
) {
    let weights = Packed::<S, F>::new(s, bytes);
    // Q8_0 is best left to the processor's own fetching: on Zen 3, hints cost SmolLM2 a quarter of its speed.
    if F::BITS < 8 {
        fetch_ahead::<S, F>(s, bytes, group, AHEAD);
    }
    let mut own = if group == 0 { [[s.splat_word(0); 2]] } else { *totals };
    add_group::<S, F, 1>(s, weights, group, [x], &mut own);
    if group + 1 == F::GROUPS {
        add_block::<S, F, 1>(s, weights, [x], own, sums);
    } else {
        *totals = own;
    }
}

#[inline(always)]
fn fetch_ahead<S: Simd, F: Format>(s: S, block: &[u8], group: usize, ahead: usize) {
    let share = F::BYTES * TILE_ROWS / F::GROUPS;
    for line in 0..share.div_ceil(CACHE_LINE) {
        s.prefetch(block.as_ptr().wrapping_add(ahead + group * share + line * CACHE_LINE));
    }
}

/// Unpacks a panel into the first-level cache, and passes all inputs by it.
fn many<S: Simd, F: Format>(s: S, operands: &Operands<'_>, items: Range<usize>) {
    let (block_bytes, panel_blocks) = (F::BYTES * TILE_ROWS, PANEL / F::GROUPS);
    let mut panel = [Unpacked::zero(s); PANEL];
    let mut sums: [Column<S>; BATCH] = bytemuck::Zeroable::zeroed();
    let sums = &mut sums[..operands.inputs.len()];
    for tile in items {
        for (index, bytes) in
            operands.rows(tile * TILE_ROWS, TILE_ROWS).chunks(panel_blocks * block_bytes).enumerate()
        {
            let panel = &mut panel[..bytes.len() / block_bytes * F::GROUPS];
            unpack::<S, F>(s, bytes, panel);
            let start = index * panel_blocks * Levels::<F>::WORDS;
            let (inputs, rest) = operands.inputs.as_chunks::<TOGETHER>();
            let (together, alone) = sums.as_chunks_mut::<TOGETHER>();
            pass::<S, F, TOGETHER>(s, panel, inputs, start, together);
            pass::<S, F, 1>(s, panel, rest.as_chunks().0, start, alone.as_chunks_mut().0);
        }
        for (input, sums) in sums.iter_mut().enumerate() {
            operands.store(
                input,
                tile,
                bytemuck::cast(std::mem::replace(sums, bytemuck::Zeroable::zeroed())),
            );
        }
    }
}

fn unpack<S: Simd, F: Format>(s: S, bytes: &[u8], panel: &mut [Unpacked<S>]) {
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
fn pass<S: Simd, F: Format, const N: usize>(
    s: S,
    panel: &[Unpacked<S>],
    inputs: &[[&[f32]; N]],
    start: usize,
    sums: &mut [[Column<S>; N]],
) {
    vectorized!(s, {
        let words = Levels::<F>::WORDS;
        for (inputs, sums) in inputs.iter().zip(sums) {
            let inputs: [&[u32]; N] =
                from_fn(|i| must_cast_slice(&inputs[i][start..][..panel.len() / F::GROUPS * words]));
            for (index, weights) in panel.chunks_exact(F::GROUPS).enumerate() {
                // SAFETY: each input was just cut to as many blocks as the panel has.
                let x = from_fn(|i| unsafe {
                    from_raw_parts(inputs[i].as_ptr().add(index * words), Levels::<F>::WORDS)
                });
                let mut totals = [[s.splat_word(0); 2]; N];
                for group in 0..F::GROUPS {
                    add_group::<S, F, N>(s, weights, group, x, &mut totals);
                }
                add_block::<S, F, N>(s, weights, x, totals, sums);
            }
        }
    });
}

/// Adds a group's integer products with each input's block `x` to the totals.
#[inline(always)]
fn add_group<S: Simd, F: Format, const N: usize>(
    s: S,
    weights: impl Source<S>,
    group: usize,
    x: [&[u32]; N],
    totals: &mut [Totals<S>; N],
) {
    let start = group * Levels::<F>::GROUP;
    let mut partial = [[s.splat_word(0); 2]; N];
    eight_times!(S, |step| {
        let levels = [weights.levels(group, step, 0), weights.levels(group, step, 1)];
        for input in 0..N {
            let x = s.splat_word(x[input][start + step]);
            for side in 0..2 {
                let so_far = (!step.is_multiple_of(F::RUN)).then_some(partial[input][side]);
                partial[input][side] = s.pin(s.dot(so_far, levels[side], x));
            }
        }
        if (step + 1).is_multiple_of(F::RUN) {
            add_run::<S, F, N>(s, weights, (group, step / F::RUN), x, partial, totals);
        }
    });
}

#[inline(always)]
fn add_run<S: Simd, F: Format, const N: usize>(
    s: S,
    weights: impl Source<S>,
    (group, run): (usize, usize),
    x: [&[u32]; N],
    partial: [[S::Words; 2]; N],
    totals: &mut [Totals<S>; N],
) {
    for input in 0..N {
        let excess = if F::CENTRE > 0 { x[input][group * Levels::<F>::GROUP + STEPS + run] } else { 0 };
        for side in 0..2 {
            let scale = if F::GROUPS > 1 { weights.scale(group, run, side) } else { s.splat_word(0x1_0001) };
            totals[input][side] =
                s.add_words(totals[input][side], s.settle(partial[input][side], excess, scale));
        }
    }
}

/// Adds a whole block's totals to the sums.
#[inline(always)]
fn add_block<S: Simd, F: Format, const N: usize>(
    s: S,
    weights: impl Source<S>,
    x: [&[u32]; N],
    totals: [Totals<S>; N],
    sums: &mut [Column<S>; N],
) {
    for input in 0..N {
        let (scale, level_sums) =
            (s.splat(f32::from_bits(x[input][Levels::<F>::SCALE])), &x[input][Levels::<F>::SUMS..]);
        for side in 0..2 {
            let mut value = s.mul(s.to_floats(totals[input][side]), weights.unit(0, side));
            if F::OFFSET && F::GROUPS == 1 {
                value = s.mul_add(weights.unit(1, side), s.splat(f32::from_bits(level_sums[0])), value);
            } else if F::OFFSET {
                let mut taken = s.splat_word(0);
                for (pair, &level_sums) in level_sums[..OFFSET_PAIRS.len()].iter().enumerate() {
                    taken = s.add_words(
                        taken,
                        s.pair_products(weights.offsets(pair, side), s.splat_word(level_sums)),
                    );
                }
                value = s.mul_add(weights.unit(1, side), s.to_floats(taken), value);
            }
            sums[input][side] = s.mul_add(value, scale, sums[input][side]);
        }
    }
}
