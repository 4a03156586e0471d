//! Layers with a state. Threads share out channels, and each walks its span's tokens in order.

use bytemuck::{Pod, cast};
use dacapo_graph::{Op, StateId};

use super::float::Column;
use super::product::store_line;
use crate::caches::FloatLine;
use crate::frame::Frame;
use crate::plan::Instruction;
use crate::simd::{Simd, vectorized};
use crate::tile::TILE_ROWS;

/// The channels of a convolution that make an item of work.
const CHANNELS: usize = 512;

/// `len` values of a span's new state from the `start`th on, set to those of its old state.
///
/// # Safety
/// No other thread may take these values of this span during the stage.
unsafe fn resume<'a, T: Pod>(
    frame: &Frame<'a>,
    id: StateId,
    span: usize,
    start: usize,
    len: usize,
) -> &'a mut [T] {
    let (memory, slots) = (frame.memory, frame.spans[span].state);
    let start = |slot| memory.layout.slot(id, slot) * (size_of::<FloatLine>() / size_of::<T>()) + start;
    // SAFETY: no other span reads or writes the slot that this one writes.
    let state = unsafe { memory.states.get_mut(start(slots.to), len) };
    match slots.from {
        None => state.fill(T::zeroed()),
        Some(from) if from != slots.to => {
            // SAFETY: no other span writes the slot that this one reads.
            state.copy_from_slice(unsafe { memory.states.get(start(from), len) });
        }
        Some(_) => {}
    }
    state
}

pub fn convolution<S: Simd>(s: S, frame: &Frame<'_>, instruction: &Instruction) {
    let node = frame.node(instruction);
    let Op::Convolution { taps, state } = node.op else { unreachable!("not a convolution") };
    let (channels, kept) = (node.shape.dim, frame.graph[taps].columns - 1);
    let (x, taps, pieces) =
        (frame.input(instruction, 0), frame.input(instruction, 1), channels.div_ceil(CHANNELS));
    frame.pool.run(frame.spans.len() * pieces, &|items, _| {
        for item in items {
            let (span, first) = (item / pieces, item % pieces * CHANNELS);
            let (rows, len) = (frame.span_rows(span), CHANNELS.min(channels - first));
            // SAFETY: each item is given to one thread.
            let earlier: &mut [f32] = unsafe { resume(frame, state, span, first * kept, len * kept) };
            // Inputs are counted from the oldest that the state kept.
            let current = |input: usize| x.part(rows.start + input - kept, first, len);
            vectorized!(s, {
                for (token, row) in rows.clone().enumerate() {
                    // SAFETY: as above.
                    let out = unsafe { frame.output(instruction, row * channels + first, len) };
                    out.fill(0.0);
                    for (tap, input) in (token..=token + kept).enumerate() {
                        let x = if input < kept { &earlier[input * len..][..len] } else { current(input) };
                        for ((out, x), tap) in
                            out.iter_mut().zip(x).zip(taps.part(0, tap * channels + first, len))
                        {
                            *out += x * tap;
                        }
                    }
                }
            });
            let stale = rows.len().min(kept);
            earlier.copy_within(stale * len.., 0);
            for (age, earlier) in earlier.rchunks_exact_mut(len).take(stale).enumerate() {
                earlier.copy_from_slice(x.part(rows.end - 1 - age, first, len));
            }
        }
    });
}

/// The columns of a state evolve independently, so an item of work is a strip of 16, which stays in
/// the first-level cache for a whole span. One pass over it applies a token, reads the output and
/// recalls the next token's key. That is four operations for each value, where the chunked form
/// needs three and its triangular solve, and it rounds alike however a sequence is cut.
pub fn delta_net<S: Simd>(s: S, frame: &Frame<'_>, instruction: &Instruction) {
    let node = frame.node(instruction);
    let Op::DeltaNet { state } = node.op else { unreachable!("not a delta net") };
    let [queries, keys, values, decays, betas] = std::array::from_fn(|index| frame.input(instruction, index));
    let (key_shape, shape) = (frame.graph[node.inputs[0]].shape, node.shape);
    let head_strips = shape.dim.div_ceil(TILE_ROWS);
    let strips = shape.heads * head_strips;
    frame.pool.run(frame.spans.len() * strips, &|items, _| {
        for item in items {
            let (span, strip) = (item / strips, item % strips);
            let (head, column) = (strip / head_strips, strip % head_strips * TILE_ROWS);
            let (first, len) = (head * shape.dim + column, TILE_ROWS.min(shape.dim - column));
            let (rows, key_start) = (frame.span_rows(span), head % key_shape.heads * key_shape.dim);
            let key = |row: usize| keys.part(row, key_start, key_shape.dim);
            // SAFETY: each item is given to one thread.
            let strip = unsafe { resume(frame, state, span, strip * key_shape.dim, key_shape.dim) };
            vectorized!(s, {
                let mut recalled = recall(s, strip, key(rows.start));
                for row in rows.clone() {
                    let (decay, beta) =
                        (s.splat(decays.part(row, head, 1)[0].exp()), s.splat(betas.part(row, head, 1)[0]));
                    let mut change: Column<S> = cast(load_line(values.part(row, first, len)));
                    for side in 0..2 {
                        change[side] = s.mul(beta, s.sub(change[side], s.mul(decay, recalled[side])));
                    }
                    let vectors = [
                        key(row),
                        queries.part(row, key_start, key_shape.dim),
                        key((row + 1).min(rows.end - 1)),
                    ];
                    let read;
                    [read, recalled] = update(s, strip, decay, change, vectors);
                    // SAFETY: as above.
                    store_line(cast(read), unsafe {
                        frame.output(instruction, row * shape.width() + first, len)
                    });
                }
            });
        }
    });
}

#[inline(always)]
fn load_line(values: &[f32]) -> FloatLine {
    values
        .first_chunk()
        .copied()
        .unwrap_or_else(|| std::array::from_fn(|i| values.get(i).copied().unwrap_or(0.0)))
}

#[inline(always)]
fn recall<S: Simd>(s: S, strip: &[FloatLine], key: &[f32]) -> Column<S> {
    let mut sums = [s.splat(0.0); 2];
    for (line, &key) in strip.iter().zip(key) {
        s.prefetch(line.as_ptr().wrapping_add(strip.len() * TILE_ROWS).cast());
        let line: Column<S> = cast(*line);
        for side in 0..2 {
            sums[side] = s.mul_add(line[side], s.splat(key), sums[side]);
        }
    }
    sums
}

/// Decays the strip and adds `key * change'`. Returns what it then holds for `query` and `next_key`.
#[inline(always)]
fn update<S: Simd>(
    s: S,
    strip: &mut [FloatLine],
    decay: S::Floats,
    change: Column<S>,
    [key, query, next_key]: [&[f32]; 3],
) -> [Column<S>; 2] {
    let (mut read, mut recalled) = ([s.splat(0.0); 2], [s.splat(0.0); 2]);
    for (((line, &key), &query), &next_key) in strip.iter_mut().zip(key).zip(query).zip(next_key) {
        let mut state: Column<S> = cast(*line);
        for side in 0..2 {
            state[side] = s.mul_add(change[side], s.splat(key), s.mul(state[side], decay));
            read[side] = s.mul_add(state[side], s.splat(query), read[side]);
            recalled[side] = s.mul_add(state[side], s.splat(next_key), recalled[side]);
        }
        *line = cast(state);
    }
    [read, recalled]
}
