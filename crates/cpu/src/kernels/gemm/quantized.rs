//! Products of quantized tiles with quantized activations.
//!
//! The kernel for one input and the one for many take the same sums in the same order, and so give the
//! same bits.

use std::ops::Range;
use std::slice::from_raw_parts;

use bytemuck::{Zeroable, cast, must_cast_slice};

use super::block_dot::{add_block, add_group};
use super::blocking::{ABREAST, BATCH, Blocking, STREAMS};
use super::operands::Operands;
use crate::kernels::quant::activations::Levels;
use crate::kernels::quant::formats::Format;
use crate::kernels::quant::unpack::{Packed, Unpacked};
use crate::layout::tile::TILE_ROWS;
use crate::simd::{Lanes, Wide, eight_times, vectorized};
use crate::sys::region::CACHE_LINE;

/// The groups that are unpacked at a time for many inputs.
const PANEL: usize = 8;

/// The inner loops of one format. What calls them is compiled once for all formats.
pub struct Loops<S: Wide> {
    groups: usize,
    block_bytes: usize,
    /// Those of a block of activations.
    pub words: usize,
    one: Option<One<S>>,
    unpack: fn(S, &[u8], &mut [Unpacked<S>]),
    /// For [`Blocking::together`] inputs at a time, and for one at a time.
    passes: [Pass<S>; 2],
}

type One<S> = fn(S, [&[u8]; STREAMS], &[u32]) -> [<S as Lanes>::Floats; STREAMS];
type Pass<S> = fn(S, &[Panel<S>], &[&[f32]], Range<usize>, &mut [<S as Lanes>::Floats]);
type Panel<S> = [Unpacked<S>; PANEL];

impl<S: Wide> Loops<S> {
    pub fn of<F: Format>() -> Self {
        let passes: [Pass<S>; 2] = if const { S::ROOMY } {
            [pass::<S, F::Like, ABREAST, { Blocking::ROOMY.together }>, pass::<S, F::Like, ABREAST, 1>]
        } else if const { S::UNROLL } {
            [pass::<S, F::Like, 1, { Blocking::CRAMPED.together }>, pass::<S, F::Like, 1, 1>]
        } else {
            [pass::<S, F::Like, 1, 1>; 2]
        };
        Self {
            groups: F::GROUPS,
            block_bytes: F::BYTES * TILE_ROWS,
            words: Levels::<S, F>::WORDS,
            // Beside looking up a codebook, or portable unpacking, going through a panel hardly counts.
            one: if const { S::UNROLL && F::BITS > 0 } { Some(one::<S, F>) } else { None },
            unpack: unpack::<S, F>,
            passes,
        }
    }

    pub fn multiply(&self, s: S, operands: &Operands<'_>, items: Range<usize>) {
        let (Some(one), [input]) = (self.one, operands.inputs) else { return self.many(s, operands, items) };
        for item in items {
            // A stream that has run out repeats the first, from the cache.
            let mut tiles = [operands.rows(item * TILE_ROWS, TILE_ROWS); STREAMS];
            for (bytes, tile) in tiles.iter_mut().zip(operands.tiles_of(item)) {
                *bytes = operands.rows(tile * TILE_ROWS, TILE_ROWS);
            }
            for (tile, sums) in operands.tiles_of(item).zip(one(s, tiles, must_cast_slice(input))) {
                operands.store(0, tile, cast(sums));
            }
        }
    }

    /// Unpacks panels into the first-level cache, and passes all inputs by them.
    fn many(&self, s: S, operands: &Operands<'_>, items: Range<usize>) {
        let Blocking { abreast, together, .. } = Blocking::of::<S>();
        let (inputs, panel_blocks) = (operands.inputs, PANEL / self.groups);
        let (blocks, batched) = (inputs[0].len() / self.words, inputs.len() - inputs.len() % together);
        let mut panels = [[Unpacked::zero(s); PANEL]; ABREAST];
        let mut sums: [S::Floats; ABREAST * BATCH] = Zeroable::zeroed();
        for item in items {
            let (mut tiles, mut count) = ([0; STREAMS], 0);
            for tile in operands.tiles_of(item) {
                // Each input's results go to a line of their own, too far apart for the processor to guess.
                (0..inputs.len()).for_each(|input| s.prefetch(operands.destination(input, tile)));
                (tiles[count], count) = (tile, count + 1);
            }
            let (tiles, share) = (tiles[..count].chunks(abreast), abreast * inputs.len());
            for first in (0..blocks).step_by(panel_blocks) {
                let some = first..blocks.min(first + panel_blocks);
                for (tiles, sums) in tiles.clone().zip(sums.chunks_mut(share)) {
                    for (tile, panel) in tiles.iter().zip(&mut panels) {
                        let bytes = &operands.rows(tile * TILE_ROWS, TILE_ROWS)[first * self.block_bytes..];
                        (self.unpack)(s, bytes, &mut panel[..some.len() * self.groups]);
                    }
                    let (most, rest) = sums.split_at_mut(abreast * batched);
                    (self.passes[0])(s, &panels, &inputs[..batched], some.clone(), most);
                    (self.passes[1])(s, &panels, &inputs[batched..], some.clone(), rest);
                }
            }
            for (tiles, sums) in tiles.zip(sums.chunks_mut(share)) {
                for (input, sums) in sums.chunks_mut(abreast).enumerate() {
                    for (&tile, sums) in tiles.iter().zip(&*sums) {
                        operands.store(input, tile, cast(*sums));
                    }
                }
                sums.fill(Zeroable::zeroed());
            }
        }
    }
}

/// Unpacks into registers, a group of each stream in turn.
fn one<S: Wide, F: Format>(s: S, tiles: [&[u8]; STREAMS], input: &[u32]) -> [S::Floats; STREAMS] {
    let (block_bytes, blocks) = (F::BYTES * TILE_ROWS, input.len() / Levels::<S, F>::WORDS);
    assert!(tiles.iter().all(|tile| tile.len() == blocks * block_bytes));
    vectorized!(s, {
        let mut sums = [[[s.splat(0.0)]]; STREAMS];
        for (index, x) in input.chunks_exact(Levels::<S, F>::WORDS).enumerate() {
            let mut totals = [[[s.splat_word(0)]]; STREAMS];
            // No other input shares the cost of unpacking, so its shifts should be constants.
            eight_times!(S, |group| if group < F::GROUPS {
                for stream in 0..Blocking::of::<S>().streams {
                    let start = tiles[stream].as_ptr().wrapping_add(index * F::BYTES * TILE_ROWS);
                    // SAFETY: each tile has as many blocks as the input.
                    let bytes = unsafe { from_raw_parts(start, F::BYTES * TILE_ROWS) };
                    step::<S, F>(s, bytes, group, x, &mut totals[stream], &mut sums[stream]);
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
    totals: &mut [[S::Words; 1]; 1],
    sums: &mut [[S::Floats; 1]; 1],
) {
    let weights = [Packed::<S, F>::new(s, bytes)];
    // On Zen 3, hints for Q8_0 cost SmolLM2 a tenth of its speed.
    if S::ROOMY || F::BITS < 8 {
        fetch_ahead::<S, F>(s, bytes, group, Blocking::of::<S>().ahead);
    }
    add_group::<S, F, 1, 1>(s, weights, group, [x], totals);
    if group + 1 == F::GROUPS {
        add_block::<S, F, 1, 1>(s, weights, [x], *totals, sums);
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
                let ahead = Blocking::of::<S>().ahead.max(PANEL / F::GROUPS * F::BYTES * TILE_ROWS);
                fetch_ahead::<S, F>(s, bytes, group, ahead);
                unpacked.fill(Packed::<S, F>::new(s, bytes), group);
            }
        }
    });
}

/// Adds the products of `M` panels with those blocks of the inputs, `N` inputs at a time.
fn pass<S: Wide, F: Format, const M: usize, const N: usize>(
    s: S,
    panels: &[Panel<S>],
    inputs: &[&[f32]],
    blocks: Range<usize>,
    sums: &mut [S::Floats],
) {
    vectorized!(s, {
        let (inputs, words, panels) = (inputs.as_chunks::<N>().0, Levels::<S, F>::WORDS, &panels[..M]);
        let (start, blocks) = (blocks.start * words, blocks.len().min(PANEL / F::GROUPS));
        let sums = sums.as_chunks_mut::<M>().0.as_chunks_mut::<N>().0;
        for (index, (own, sums)) in inputs.iter().zip(sums).enumerate() {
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
                let (mut weights, mut x): ([&[Unpacked<S>]; M], _) = ([&[]; M], x);
                for (weights, panel) in weights.iter_mut().zip(panels) {
                    *weights = &panel[index * F::GROUPS..][..F::GROUPS];
                }
                for x in &mut x {
                    // SAFETY: each input was just cut to this many blocks.
                    *x = unsafe { from_raw_parts(x.as_ptr().add(index * words), words) };
                }
                let mut totals = [[s.splat_word(0); M]; N];
                for group in 0..F::GROUPS {
                    add_group::<S, F, M, N>(s, weights, group, x, &mut totals);
                }
                add_block::<S, F, M, N>(s, weights, x, totals, sums);
            }
        }
    });
}
