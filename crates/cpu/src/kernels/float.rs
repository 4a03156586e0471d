//! Products of float weights, read where their file is mapped, with f32 activations.
//!
//! Each output is a chain of multiply-adds in each lane, whichever block it is computed in.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{must_cast, pod_read_unaligned};
use dacapo_gguf::BlockType;

use super::math::{load_partial, sum_lanes};
use super::product::{BATCH, Operands, STREAMS};
use crate::simd::{Lanes, vectorized};
use crate::tile::TILE_ROWS;

/// With three inputs, the sums of this many rows and their operands fill 16 registers.
const ROWS: usize = STREAMS;
/// How far ahead of the products each row is fetched, in bytes.
const AHEAD: usize = 1024;

trait Element {
    /// Of one value.
    const BYTES: usize;
    fn widen<S: Lanes>(s: S, bytes: &[u8]) -> S::Floats;
}

macro_rules! element {
    ($name:ident, $bytes:literal, |$s:ident, $stored:ident| $widened:expr) => {
        struct $name;

        impl Element for $name {
            const BYTES: usize = $bytes;

            #[inline(always)]
            fn widen<S: Lanes>($s: S, bytes: &[u8]) -> S::Floats {
                let $stored = pod_read_unaligned(&bytes[..Self::BYTES * S::COUNT]);
                $widened
            }
        }
    };
}

element!(F32, 4, |s, stored| s.load(&stored));
element!(F16, 2, |s, stored| s.widen_f16(stored));
element!(BF16, 2, |s, stored| s.widen_bf16(stored));

pub fn multiply<S: Lanes>(s: S, block_type: BlockType, operands: &Operands<'_>, items: Range<usize>) {
    match block_type {
        BlockType::F16 => multiply_as::<S, F16>(s, operands, items),
        BlockType::BF16 => multiply_as::<S, BF16>(s, operands, items),
        _ => multiply_as::<S, F32>(s, operands, items),
    }
}

fn multiply_as<S: Lanes, E: Element>(s: S, operands: &Operands<'_>, items: Range<usize>) {
    // Past the last row, it is computed again and not stored.
    let row =
        |tile: usize, index: usize| operands.rows((tile * TILE_ROWS + index).min(operands.row_count - 1), 1);
    let mut lines = [[0.0; TILE_ROWS]; BATCH];
    for item in items {
        let mut tiles = operands.tiles_of(item);
        let count = TILE_ROWS.min(operands.row_count - item * TILE_ROWS);
        if let [input] = *operands.inputs {
            let streams: [_; STREAMS] = from_fn(|_| tiles.next().unwrap_or(item));
            for index in 0..count {
                let [sums] = block::<S, E, 1>(s, streams.map(|tile| row(tile, index)), &[input]);
                lines.iter_mut().zip(sums).for_each(|(line, sum)| line[index] = sum);
            }
            operands.tiles_of(item).zip(&lines).for_each(|(tile, &line)| operands.store(0, tile, line));
            continue;
        }
        for (inputs, lines) in operands.inputs.chunks(3).zip(lines.chunks_mut(3)) {
            for first in (0..count).step_by(ROWS) {
                let rows = from_fn(|index| row(item, first + index));
                let sums: &[_] = match inputs.len() {
                    1 => &block::<S, E, 1>(s, rows, inputs),
                    2 => &block::<S, E, 2>(s, rows, inputs),
                    _ => &block::<S, E, 3>(s, rows, inputs),
                };
                lines
                    .iter_mut()
                    .zip(sums)
                    .for_each(|(line, sums)| line[first..][..ROWS].copy_from_slice(sums));
            }
        }
        (0..operands.inputs.len()).for_each(|input| operands.store(input, item, lines[input]));
    }
}

fn block<S: Lanes, E: Element, const INPUTS: usize>(
    s: S,
    rows: [&[u8]; ROWS],
    inputs: &[&[f32]],
) -> [[f32; ROWS]; INPUTS] {
    let inputs: [&[f32]; INPUTS] = from_fn(|input| inputs[input]);
    let columns = inputs[0].len();
    assert!(
        inputs.iter().all(|x| x.len() == columns) && rows.iter().all(|row| row.len() == columns * E::BYTES)
    );
    vectorized!(s, {
        let (mut sums, mut x) = ([[s.splat(0.0); ROWS]; INPUTS], [s.splat(0.0); INPUTS]);
        let (whole, step) = (columns / S::COUNT, E::BYTES * S::COUNT);
        for index in 0..whole {
            for input in 0..INPUTS {
                // SAFETY: the lengths were just checked.
                x[input] = s.load(unsafe { &*inputs[input].as_ptr().add(index * S::COUNT).cast() });
            }
            for (row, stored) in rows.iter().enumerate() {
                // SAFETY: likewise.
                let bytes = unsafe { stored.get_unchecked(index * step..(index + 1) * step) };
                if INPUTS == 1 {
                    s.prefetch(bytes.as_ptr().wrapping_add(AHEAD));
                }
                accumulate(s, &mut sums, row, E::widen(s, bytes), x);
            }
        }
        if whole * S::COUNT < columns {
            for input in 0..INPUTS {
                x[input] = load_partial(s, &inputs[input][whole * S::COUNT..], 0.0);
            }
            for (row, bytes) in rows.iter().enumerate() {
                let (tail, mut padded) = (&bytes[whole * step..], [0; F32::BYTES * TILE_ROWS]);
                padded[..tail.len()].copy_from_slice(tail);
                accumulate(s, &mut sums, row, E::widen(s, &padded), x);
            }
        }
        let mut out = [[0.0; ROWS]; INPUTS];
        for (out, &sum) in out.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
            *out = sum_lanes(s, sum);
        }
        out
    })
}

#[inline(always)]
fn accumulate<S: Lanes, const INPUTS: usize>(
    s: S,
    sums: &mut [[S::Floats; ROWS]; INPUTS],
    row: usize,
    weights: S::Floats,
    x: [S::Floats; INPUTS],
) {
    for input in 0..INPUTS {
        sums[input][row] = must_cast(s.pin(must_cast(s.mul_add(weights, x[input], sums[input][row]))));
    }
}
