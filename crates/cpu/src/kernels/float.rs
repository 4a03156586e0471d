//! Products of float tiles with f32 inputs: float weights, and both halves of attention.
//!
//! Each output is one chain of multiply-adds over its columns in order, whichever block it is in.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, cast};

use super::product::Operands;
use crate::caches::{FloatLine, Line};
use crate::simd::{LANES, Simd, vectorized};

/// A value for each row of a tile.
pub type Column<S> = [<S as Simd>::Floats; 2];

/// How a tile's columns are stored.
pub trait Element {
    type Line: Pod;
    fn widen<S: Simd>(s: S, line: &Self::Line) -> Column<S>;
}

pub struct F32;
pub struct F16;
pub struct BF16;

impl Element for F32 {
    type Line = FloatLine;

    #[inline(always)]
    fn widen<S: Simd>(_: S, line: &FloatLine) -> Column<S> {
        cast(*line)
    }
}

impl Element for F16 {
    type Line = Line;

    #[inline(always)]
    fn widen<S: Simd>(s: S, line: &Line) -> Column<S> {
        let [low, high]: &[[u16; LANES]; 2] = bytemuck::cast_ref(line);
        [s.widen_f16(*low), s.widen_f16(*high)]
    }
}

impl Element for BF16 {
    type Line = Line;

    #[inline(always)]
    fn widen<S: Simd>(s: S, line: &Line) -> Column<S> {
        let [low, high]: &[[u16; LANES]; 2] = bytemuck::cast_ref(line);
        [s.widen_bf16(*low), s.widen_bf16(*high)]
    }
}

/// Adds the products of tiles and inputs to `sums`, while fetching as much again from `ahead`.
#[inline(always)]
pub fn accumulate<S: Simd, E: Element, const TILES: usize, const INPUTS: usize>(
    s: S,
    sums: &mut [[Column<S>; TILES]; INPUTS],
    tiles: [&[E::Line]; TILES],
    inputs: [&[f32]; INPUTS],
    ahead: [*const E::Line; TILES],
) {
    let columns = tiles[0].len();
    assert!(tiles.iter().all(|tile| tile.len() == columns) && inputs.iter().all(|x| x.len() >= columns));
    for column in 0..columns {
        for tile in 0..TILES {
            s.prefetch(ahead[tile].wrapping_add(column).cast());
            // SAFETY: the lengths were just checked.
            let [low, high] = E::widen(s, unsafe { tiles[tile].get_unchecked(column) });
            for input in 0..INPUTS {
                // SAFETY: likewise.
                let x = s.splat(unsafe { *inputs[input].get_unchecked(column) });
                let sum = &mut sums[input][tile];
                *sum = [s.mul_add(low, x, sum[0]), s.mul_add(high, x, sum[1])];
            }
        }
    }
}

/// A product that can be computed a block of registers at a time.
pub trait Blocked {
    fn block<const TILES: usize, const INPUTS: usize>(&mut self, first_tile: usize, first_input: usize);
}

/// Covers a product with blocks of up to twelve sums, which with their operands fill 16 registers.
pub fn cover(product: &mut impl Blocked, tiles: Range<usize>, inputs: usize) {
    for tile in tiles.clone().step_by(2) {
        let pair = tile..tiles.end.min(tile + 2);
        let mut input = 0;
        for blocks_left in (1..=inputs.div_ceil(6)).rev() {
            let count = (inputs - input).div_ceil(blocks_left);
            match (pair.len(), count) {
                (2, 1) => product.block::<2, 1>(tile, input),
                (2, 2) => product.block::<2, 2>(tile, input),
                (2, 3) => product.block::<2, 3>(tile, input),
                _ => pair.clone().for_each(|tile| match count {
                    1 => product.block::<1, 1>(tile, input),
                    2 => product.block::<1, 2>(tile, input),
                    3 => product.block::<1, 3>(tile, input),
                    4 => product.block::<1, 4>(tile, input),
                    5 => product.block::<1, 5>(tile, input),
                    _ => product.block::<1, 6>(tile, input),
                }),
            }
            input += count;
        }
    }
}

pub fn multiply<S: Simd, E: Element>(s: S, operands: &Operands<'_>, tiles: Range<usize>) {
    cover(&mut Weights::<S, E> { s, operands, element: PhantomData }, tiles, operands.inputs.len());
}

struct Weights<'a, S, E> {
    s: S,
    operands: &'a Operands<'a>,
    element: PhantomData<E>,
}

impl<S: Simd, E: Element> Blocked for Weights<'_, S, E> {
    fn block<const TILES: usize, const INPUTS: usize>(&mut self, first_tile: usize, first_input: usize) {
        const AHEAD_LINES: usize = 32;
        let Self { s, operands, .. } = *self;
        let tiles: [&[E::Line]; TILES] =
            std::array::from_fn(|i| bytemuck::cast_slice(operands.tile(first_tile + i)));
        let inputs = std::array::from_fn(|i| operands.inputs[first_input + i]);
        let ahead = tiles.map(|tile| tile.as_ptr().wrapping_add(AHEAD_LINES));
        let sums = vectorized!(s, {
            let mut sums = [[[s.splat(0.0); 2]; TILES]; INPUTS];
            accumulate::<S, E, TILES, INPUTS>(s, &mut sums, tiles, inputs, ahead);
            sums
        });
        for (input, sums) in sums.into_iter().enumerate() {
            for (tile, sums) in sums.into_iter().enumerate() {
                operands.store(s, first_input + input, first_tile + tile, sums);
            }
        }
    }
}
