//! Depthwise causal convolution: `y[t, c] = sum over j of taps[c, j] * x[t - (K - 1) + j, c]`, for `K` taps.
//!
//! The state holds the last `K - 1` inputs. A work item is a range of channels of one sequence.

use dacapo_graph::{StateId, WeightId};

use super::state::resume;
use crate::kernels::frame::Frame;
use crate::kernels::stage::Instruction;
use crate::simd::{Wide, vectorized};

/// The channels of a convolution that make an item of work.
const CHANNELS: usize = 512;

pub fn convolution<S: Wide>(
    s: S,
    frame: &Frame<'_>,
    taps: WeightId,
    state: StateId,
    instruction: &Instruction,
) {
    let node = frame.node(instruction);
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
            let current = |input: usize| x.slice(rows.start + input - kept, first, len);
            vectorized!(s, {
                for (token, row) in rows.clone().enumerate() {
                    // SAFETY: as above.
                    let out = unsafe { frame.output(instruction, row * channels + first, len) };
                    out.fill(0.0);
                    for (tap, input) in (token..=token + kept).enumerate() {
                        let x = if input < kept { &earlier[input * len..][..len] } else { current(input) };
                        for ((out, x), tap) in
                            out.iter_mut().zip(x).zip(taps.slice(0, tap * channels + first, len))
                        {
                            *out += x * tap;
                        }
                    }
                }
            });
            let stale = rows.len().min(kept);
            earlier.copy_within(stale * len.., 0);
            for (age, earlier) in earlier.rchunks_exact_mut(len).take(stale).enumerate() {
                earlier.copy_from_slice(x.slice(rows.end - 1 - age, first, len));
            }
        }
    });
}
