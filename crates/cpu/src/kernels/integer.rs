//! Products of quantized tiles with quantized activations.
//!
//! Eight rows of a group are unpacked into registers once, and every input of the batch then passes
//! by them. Sums within a block are exact integers, and blocks are added in order.

use std::ops::Range;

use super::formats::{Block, Format, OFFSET_PAIRS, STEPS};
use super::product::{BATCH, Operands, STREAMS};
use super::quantize::Levels;
use crate::region::CACHE_LINE;
use crate::simd::{Simd, vectorized};
use crate::tile::TILE_ROWS;

/// How far ahead of the products each stream of weights is fetched, in bytes.
const AHEAD: usize = 768;

pub fn multiply<S: Simd, F: Format>(s: S, operands: &Operands<'_>, items: Range<usize>) {
    if operands.inputs.len() == 1 {
        multiply_up_to::<S, F, STREAMS, 1>(s, operands, items);
    } else {
        multiply_up_to::<S, F, 1, BATCH>(s, operands, items);
    }
}

fn multiply_up_to<S: Simd, F: Format, const TILES: usize, const INPUTS: usize>(
    s: S,
    operands: &Operands<'_>,
    items: Range<usize>,
) {
    let blocks = operands.row_bytes / F::BYTES;
    assert!(operands.inputs.len() <= INPUTS);
    assert!(operands.inputs.iter().all(|input| input.len() == blocks * Levels::<F>::WORDS));
    vectorized!(s, {
        let mut pass = Pass::<S, TILES, INPUTS> {
            s,
            tiles: [&[]; TILES],
            tile_count: 0,
            inputs: operands.inputs,
            index: 0,
            sums: [[[s.splat(0.0); INPUTS]; 2]; TILES],
            totals: [[[s.splat_word(0); INPUTS]; 2]; TILES],
        };
        for item in items {
            pass.tile_count = 0;
            for tile in operands.tiles_of(item) {
                pass.tiles[pass.tile_count] = operands.rows(tile * TILE_ROWS, TILE_ROWS);
                pass.tile_count += 1;
            }
            for index in 0..blocks {
                pass.index = index;
                pass.block::<F>();
            }
            for (tile, [low, high]) in operands.tiles_of(item).zip(&mut pass.sums) {
                for (input, (low, high)) in low[..operands.inputs.len()].iter_mut().zip(high).enumerate() {
                    operands.store(input, tile, bytemuck::cast([*low, *high]));
                    (*low, *high) = (s.splat(0.0), s.splat(0.0));
                }
            }
        }
    });
}

/// Some tiles meeting some inputs, block by block.
struct Pass<'a, S: Simd, const TILES: usize, const INPUTS: usize> {
    s: S,
    tiles: [&'a [u8]; TILES],
    tile_count: usize,
    inputs: &'a [&'a [f32]],
    /// The current block, which every tile and input has.
    index: usize,
    /// By tile, side and input, over all blocks so far.
    sums: [[[S::Floats; INPUTS]; 2]; TILES],
    /// Likewise, over this block's groups so far.
    totals: [[[S::Words; INPUTS]; 2]; TILES],
}

impl<'a, S: Simd, const TILES: usize, const INPUTS: usize> Pass<'a, S, TILES, INPUTS> {
    #[inline(always)]
    fn tile_count(&self) -> usize {
        if TILES == 1 { 1 } else { self.tile_count.min(TILES) }
    }

    #[inline(always)]
    fn input_count(&self) -> usize {
        if INPUTS == 1 { 1 } else { self.inputs.len().min(INPUTS) }
    }

    #[inline(always)]
    fn weights<F: Format>(&self, tile: usize) -> &'a [u8] {
        let bytes = F::BYTES * TILE_ROWS;
        // SAFETY: the tile has block `index`.
        unsafe { self.tiles[tile].get_unchecked(self.index * bytes..(self.index + 1) * bytes) }
    }

    #[inline(always)]
    fn levels<F: Format>(&self, input: usize) -> &'a [u32] {
        let start = self.index * Levels::<F>::WORDS;
        // SAFETY: `multiply_up_to` checked that every input has as many blocks as a tile.
        bytemuck::must_cast_slice(unsafe { self.inputs[input].get_unchecked(start..start + Levels::<F>::WORDS) })
    }

    #[inline(always)]
    fn block<F: Format>(&mut self) {
        macro_rules! unrolled {
            ($($group:literal)*) => {{ $(self.group::<F>($group);)* }};
        }
        if const { F::GROUPS == 1 } {
            self.group::<F>(0);
        } else {
            if const { INPUTS == 1 && S::UNROLL } {
                // No other input shares the cost of unpacking, so its shifts should be constants.
                unrolled!(0 1 2 3 4 5 6 7);
            } else {
                for group in 0..F::GROUPS {
                    self.group::<F>(group);
                }
            }
            for tile in 0..self.tile_count() {
                for side in 0..2 {
                    self.finish::<F>(tile, side);
                }
            }
        }
    }

    #[inline(always)]
    fn group<F: Format>(&mut self, group: usize) {
        let share = F::BYTES * TILE_ROWS / F::GROUPS;
        for tile in 0..self.tile_count() {
            // The groups of a block read all over it, so the fetching stays a whole block ahead.
            let ahead = self.weights::<F>(tile).as_ptr_range().end.wrapping_add(AHEAD + group * share);
            for line in 0..share.div_ceil(CACHE_LINE) {
                self.s.prefetch(ahead.wrapping_add(line * CACHE_LINE));
            }
            for side in 0..2 {
                self.side::<F>(group, tile, side);
            }
        }
    }

    #[inline(always)]
    fn side<F: Format>(&mut self, group: usize, tile: usize, side: usize) {
        let (s, block) = (self.s, Block::new::<F>(self.s, self.weights::<F>(tile), side));
        let (mut weights, mut scales) = ([s.splat_word(0); STEPS], [s.splat_word(0); STEPS]);
        for step in 0..STEPS {
            weights[step] = F::levels(block, group, step);
            scales[step] = F::scale(block, group, step / F::RUN);
        }
        let (unit, offset) = (block.float(0), block.float(usize::from(F::OFFSET)));
        for input in 0..self.input_count() {
            let x = self.levels::<F>(input);
            let levels = &x[group * Levels::<F>::GROUP..][..Levels::<F>::GROUP];
            let mut total = if F::GROUPS == 1 { s.splat_word(0) } else { self.totals[tile][side][input] };
            for run in 0..STEPS / F::RUN {
                let (first, excess) = (run * F::RUN, if F::CENTRE > 0 { levels[STEPS + run] } else { 0 });
                let products = s.dot(&weights[first..][..F::RUN], &levels[first..], excess, scales[first]);
                total = s.add_words(total, products);
            }
            if F::GROUPS > 1 {
                self.totals[tile][side][input] = total;
                continue;
            }
            let sum = &mut self.sums[tile][side][input];
            *sum = s.mul_add(s.to_floats(total), s.mul(unit, s.splat(f32::from_bits(x[Levels::<F>::SCALE]))), *sum);
            if F::OFFSET {
                *sum = s.mul_add(offset, s.splat(f32::from_bits(x[Levels::<F>::SUMS])), *sum);
            }
        }
    }

    /// Moves the totals of a block of several groups to the sums.
    #[inline(always)]
    fn finish<F: Format>(&mut self, tile: usize, side: usize) {
        let (s, block) = (self.s, Block::new::<F>(self.s, self.weights::<F>(tile), side));
        let mut offsets = [s.splat_word(0); OFFSET_PAIRS.len()];
        for (index, offsets) in offsets.iter_mut().enumerate() {
            *offsets = F::offsets(block, index);
        }
        let (unit, offset_unit) = (block.float(0), block.float(usize::from(F::OFFSET)));
        for input in 0..self.input_count() {
            let x = self.levels::<F>(input);
            let total = std::mem::replace(&mut self.totals[tile][side][input], s.splat_word(0));
            let mut value = s.mul(s.to_floats(total), unit);
            if F::OFFSET {
                let mut taken = s.splat_word(0);
                for (&offsets, sums) in offsets.iter().zip(&x[Levels::<F>::SUMS..]) {
                    taken = s.add_words(taken, s.pair_products(offsets, s.splat_word(*sums)));
                }
                value = s.sub(value, s.mul(s.to_floats(taken), offset_unit));
            }
            let sum = &mut self.sums[tile][side][input];
            *sum = s.mul_add(value, s.splat(f32::from_bits(x[Levels::<F>::SCALE])), *sum);
        }
    }
}
