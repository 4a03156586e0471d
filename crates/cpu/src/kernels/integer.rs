//! Products of quantized tiles with quantized activations.
//!
//! Eight rows of a group are unpacked into registers once, and every input of the batch then passes
//! by them. Sums within a block are exact integers, and blocks are added in order.

use std::ops::Range;

use super::formats::{Block, Format, OFFSET_PAIRS, STEPS};
use super::product::{BATCH, Operands};
use super::quantize::Levels;
use crate::region::CACHE_LINE;
use crate::simd::{Simd, vectorized};
use crate::tile::TILE_ROWS;

/// How far ahead of the products weights are fetched, in bytes.
const AHEAD: usize = 2048;

pub fn multiply<S: Simd, F: Format>(s: S, operands: &Operands<'_>, tiles: Range<usize>) {
    // With one input, the sums stay in registers.
    if operands.inputs.len() == 1 {
        multiply_up_to::<S, F, 1>(s, operands, tiles);
    } else {
        multiply_up_to::<S, F, BATCH>(s, operands, tiles);
    }
}

fn multiply_up_to<S: Simd, F: Format, const N: usize>(s: S, operands: &Operands<'_>, tiles: Range<usize>) {
    let block_bytes = F::TYPE.block_bytes() * TILE_ROWS;
    vectorized!(s, {
        let inputs = &operands.inputs[..if N == 1 { 1 } else { operands.inputs.len().min(N) }];
        let words = operands.tile(0).len() / block_bytes * Levels::<F>::WORDS;
        assert!(inputs.iter().all(|input| input.len() == words));
        let mut sums = [[s.splat(0.0); N]; 2];
        let mut totals = [[s.splat_word(0); N]; 2];
        for tile in tiles {
            for (index, bytes) in operands.tile(tile).chunks_exact(block_bytes).enumerate() {
                let mut pass = Pass::<S, N> { s, bytes, inputs, index, sums: &mut sums, totals: &mut totals };
                pass.block::<F>();
            }
            let [low, high] = &mut sums;
            for (input, (low, high)) in low[..inputs.len()].iter_mut().zip(high).enumerate() {
                operands.store(s, input, tile, [*low, *high]);
                (*low, *high) = (s.splat(0.0), s.splat(0.0));
            }
        }
    });
}

/// One block of a tile meeting the same block of each input.
struct Pass<'a, S: Simd, const N: usize> {
    s: S,
    bytes: &'a [u8],
    /// Each has a block `index`.
    inputs: &'a [&'a [f32]],
    index: usize,
    /// By side and input, over all blocks so far.
    sums: &'a mut [[S::Floats; N]; 2],
    /// Likewise, over this block's groups so far.
    totals: &'a mut [[S::Words; N]; 2],
}

impl<'a, S: Simd, const N: usize> Pass<'a, S, N> {
    #[inline(always)]
    fn block<F: Format>(&mut self) {
        // Constant groups turn the unpacking's shifts and places into constants.
        macro_rules! groups {
            ($($group:literal)*) => {{ $(self.group::<F>($group);)* }};
        }
        if F::GROUPS == 1 {
            return groups!(0);
        }
        groups!(0 1 2 3 4 5 6 7);
        self.finish::<F>(0);
        self.finish::<F>(1);
    }

    #[inline(always)]
    fn levels<F: Format>(&self, input: usize) -> &'a [u32] {
        let start = self.index * Levels::<F>::WORDS;
        // SAFETY: `multiply_up_to` checked that every input has as many blocks as a tile.
        bytemuck::cast_slice(unsafe { self.inputs[input].get_unchecked(start..start + Levels::<F>::WORDS) })
    }

    #[inline(always)]
    fn group<F: Format>(&mut self, group: usize) {
        let share = F::TYPE.block_bytes() * TILE_ROWS / F::GROUPS;
        for line in 0..share.div_ceil(CACHE_LINE) {
            self.s.prefetch(self.bytes.as_ptr().wrapping_add(AHEAD + group * share + line * CACHE_LINE));
        }
        self.side::<F>(group, 0);
        self.side::<F>(group, 1);
    }

    #[inline(always)]
    fn side<F: Format>(&mut self, group: usize, side: usize) {
        let (s, block) = (self.s, Block::new::<F>(self.s, self.bytes, side));
        let (mut weights, mut scales) = ([s.splat_word(0); STEPS], [s.splat_word(0); STEPS]);
        for step in 0..STEPS {
            weights[step] = F::levels(block, group, step);
            scales[step] = F::scale(block, group, step / F::RUN);
        }
        let (unit, offset) = (block.float(0), block.float(usize::from(F::OFFSET)));
        for input in 0..self.inputs.len().min(N) {
            let x = self.levels::<F>(input);
            let levels = &x[group * Levels::<F>::GROUP..];
            let mut total = if group == 0 { s.splat_word(0) } else { self.totals[side][input] };
            for run in 0..STEPS / F::RUN {
                let (first, excess) = (run * F::RUN, if F::CENTRE > 0 { levels[STEPS + run] } else { 0 });
                let products = s.dot(&weights[first..][..F::RUN], &levels[first..], excess, scales[first]);
                total = s.add_words(total, products);
            }
            if F::GROUPS > 1 {
                self.totals[side][input] = total;
                continue;
            }
            let sum = &mut self.sums[side][input];
            *sum = s.mul_add(s.to_floats(total), s.mul(unit, float(s, x[Levels::<F>::SCALE])), *sum);
            if F::OFFSET {
                *sum = s.mul_add(offset, float(s, x[Levels::<F>::SUMS]), *sum);
            }
        }
    }

    /// Adds the totals of a block of several groups to the sums.
    #[inline(always)]
    fn finish<F: Format>(&mut self, side: usize) {
        let (s, block) = (self.s, Block::new::<F>(self.s, self.bytes, side));
        let mut offsets = [s.splat_word(0); OFFSET_PAIRS.len()];
        for (index, offsets) in offsets.iter_mut().enumerate() {
            *offsets = F::offsets(block, index);
        }
        let (unit, offset_unit) = (block.float(0), block.float(usize::from(F::OFFSET)));
        for input in 0..self.inputs.len().min(N) {
            let x = self.levels::<F>(input);
            let mut value = s.mul(s.to_floats(self.totals[side][input]), unit);
            if F::OFFSET {
                let mut taken = s.splat_word(0);
                for (&offsets, &sums) in offsets.iter().zip(&x[Levels::<F>::SUMS..]) {
                    taken = s.add_words(taken, s.pair_products(offsets, s.splat_word(sums)));
                }
                value = s.sub(value, s.mul(s.to_floats(taken), offset_unit));
            }
            let sum = &mut self.sums[side][input];
            *sum = s.mul_add(value, float(s, x[Levels::<F>::SCALE]), *sum);
        }
    }
}

#[inline(always)]
fn float<S: Simd>(s: S, bits: u32) -> S::Floats {
    s.splat(f32::from_bits(bits))
}
