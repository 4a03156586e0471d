//! Products of quantized tiles with quantized activations.
//!
//! The kernel for one input and the one for many take the same sums in the same order, and so give the
//! same bits.

use std::mem::replace;
use std::ops::Range;
use std::slice::from_raw_parts;

use bytemuck::{Zeroable, cast, must_cast_slice};

use super::formats::Format;
use super::product::{BATCH, Operands, STREAMS};
use super::quantize::Levels;
use super::unpack::{Packed, Source, Unpacked};
use crate::region::CACHE_LINE;
use crate::simd::{Lanes, Wide, eight_times, vectorized};
use crate::tile::{STEPS, TILE_ROWS};

/// How far ahead each stream of weights is fetched, in bytes. On Zen 3, 512 gave Q4_K 5% more than
/// none or 1,024, and 15% more than 2,048.
const AHEAD: usize = 512;
/// The groups that are unpacked at a time for many inputs.
const PANEL: usize = 8;

/// The inputs that share each load from a panel. Each takes two vectors and a pointer.
pub const fn together<S: Wide>() -> usize {
    match (S::ROOMY, S::UNROLL) {
        (true, _) => 8,
        (false, true) => 3,
        (false, false) => 1,
    }
}

/// The inner loops of one format. What calls them is compiled once for all formats.
pub struct Loops<S: Wide> {
    groups: usize,
    block_bytes: usize,
    /// Those of a block of activations.
    pub words: usize,
    one: Option<One<S>>,
    unpack: fn(S, &[u8], &mut [Unpacked<S>]),
    /// For [`together`] inputs at a time, and for one at a time.
    passes: [Pass<S>; 2],
}

type One<S> = fn(S, &[&[u8]], &[u32]) -> [<S as Lanes>::Floats; STREAMS];
type Pass<S> = fn(S, &[Unpacked<S>], &[&[f32]], usize, &mut [<S as Lanes>::Floats]);

impl<S: Wide> Loops<S> {
    pub fn of<F: Format>() -> Self {
        let batched: Pass<S> = if const { together::<S>() == 8 } {
            pass::<S, F::Like, 8>
        } else if const { together::<S>() == 3 } {
            pass::<S, F::Like, 3>
        } else {
            pass::<S, F::Like, 1>
        };
        Self {
            groups: F::GROUPS,
            block_bytes: F::BYTES * TILE_ROWS,
            words: Levels::<S, F>::WORDS,
            // Beside looking up a codebook, or portable unpacking, going through a panel hardly counts.
            one: if const { S::UNROLL && F::BITS > 0 } { Some(one::<S, F>) } else { None },
            unpack: unpack::<S, F>,
            passes: [batched, pass::<S, F::Like, 1>],
        }
    }

    pub fn multiply(&self, s: S, operands: &Operands<'_>, items: Range<usize>) {
        let (Some(one), [input]) = (self.one, operands.inputs) else { return self.many(s, operands, items) };
        for item in items {
            let (mut tiles, mut count) = ([&[][..]; STREAMS], 0);
            for tile in operands.tiles_of(item) {
                tiles[count] = operands.rows(tile * TILE_ROWS, TILE_ROWS);
                count += 1;
            }
            for (tile, sums) in operands.tiles_of(item).zip(one(s, &tiles[..count], must_cast_slice(input))) {
                operands.store(0, tile, cast(sums));
            }
        }
    }

    /// Unpacks a panel into the first-level cache, and passes all inputs by it.
    fn many(&self, s: S, operands: &Operands<'_>, items: Range<usize>) {
        let (inputs, panel_blocks) = (operands.inputs, PANEL / self.groups);
        let (blocks, batched) = (inputs[0].len() / self.words, inputs.len() - inputs.len() % together::<S>());
        let mut panel = [Unpacked::zero(s); PANEL];
        let mut sums: [S::Floats; BATCH] = Zeroable::zeroed();
        for item in items {
            for tile in operands.tiles_of(item) {
                // Each input's results go to a line of their own, too far apart for the processor to guess.
                (0..inputs.len()).for_each(|input| s.prefetch(operands.destination(input, tile)));
            }
            for first in (0..blocks).step_by(panel_blocks) {
                let (count, start) = (panel_blocks.min(blocks - first), first * self.words);
                for (tile, sums) in operands.tiles_of(item).zip(sums.chunks_mut(inputs.len())) {
                    let (bytes, panel) =
                        (operands.rows(tile * TILE_ROWS, TILE_ROWS), &mut panel[..count * self.groups]);
                    (self.unpack)(s, &bytes[first * self.block_bytes..], panel);
                    let (most, rest) = sums.split_at_mut(batched);
                    (self.passes[0])(s, panel, &inputs[..batched], start, most);
                    (self.passes[1])(s, panel, &inputs[batched..], start, rest);
                }
            }
            for (tile, sums) in operands.tiles_of(item).zip(sums.chunks_mut(inputs.len())) {
                for (input, sums) in sums.iter_mut().enumerate() {
                    operands.store(input, tile, cast(replace(sums, Zeroable::zeroed())));
                }
            }
        }
    }
}

/// Unpacks into registers, a group of each stream in turn.
fn one<S: Wide, F: Format>(s: S, tiles: &[&[u8]], input: &[u32]) -> [S::Floats; STREAMS] {
    let (block_bytes, blocks) = (F::BYTES * TILE_ROWS, input.len() / Levels::<S, F>::WORDS);
    assert!(tiles.iter().all(|tile| tile.len() == blocks * block_bytes));
    vectorized!(s, {
        let mut sums = [[s.splat(0.0)]; STREAMS];
        for (index, x) in input.chunks_exact(Levels::<S, F>::WORDS).enumerate() {
            let mut totals = [[s.splat_word(0)]; STREAMS];
            // No other input shares the cost of unpacking, so its shifts should be constants.
            eight_times!(S, |group| if group < F::GROUPS {
                for ((tile, totals), sums) in tiles.iter().zip(&mut totals).zip(&mut sums) {
                    // SAFETY: each tile has as many blocks as the input.
                    let bytes = unsafe { from_raw_parts(tile.as_ptr().add(index * block_bytes), F::BYTES * TILE_ROWS) };
                    step::<S, F>(s, bytes, group, x, totals, sums);
                }
            });
        }
        cast(sums)
    })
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
    // Q8_0 is best left to the processor's own fetching: on Zen 3, hints cost SmolLM2 a tenth of its speed.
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

/// Fills the panel from the first blocks of `bytes`.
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

/// Adds the products of a panel with the inputs' blocks from word `start` on, `N` inputs at a time.
fn pass<S: Wide, F: Format, const N: usize>(
    s: S,
    panel: &[Unpacked<S>],
    inputs: &[&[f32]],
    start: usize,
    sums: &mut [S::Floats],
) {
    vectorized!(s, {
        let (inputs, words) = (inputs.as_chunks::<N>().0, Levels::<S, F>::WORDS);
        let blocks = panel.len() / F::GROUPS;
        for (index, (own, sums)) in inputs.iter().zip(sums.as_chunks_mut::<N>().0).enumerate() {
            // A batch has more inputs than the processor can follow by itself.
            for input in inputs.get(index + 1).into_iter().flatten() {
                let first = input.as_ptr().wrapping_add(start).cast::<u8>();
                for line in 0..(PANEL / F::GROUPS * words * size_of::<u32>()).div_ceil(CACHE_LINE) {
                    s.prefetch(first.wrapping_add(line * CACHE_LINE));
                }
            }
            let mut x: [&[u32]; N] = [&[]; N];
            for (x, input) in x.iter_mut().zip(own) {
                *x = must_cast_slice(&input[start..][..blocks * words]);
            }
            for index in 0..blocks {
                let (weights, mut x) = (&panel[index * F::GROUPS..][..F::GROUPS], x);
                for x in &mut x {
                    // SAFETY: each input was just cut to as many blocks as the panel has.
                    *x = unsafe { from_raw_parts(x.as_ptr().add(index * words), words) };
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
