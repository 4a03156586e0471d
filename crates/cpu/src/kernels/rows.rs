//! Work that stays within a row.

use std::f64::consts::TAU;

use dacapo_gguf::BlockType;
use dacapo_graph::{Binary, CacheId, Node, Op, PAGE_TOKENS, Pairing, Rope, Shape, Unary, WeightId};

use super::math::{self, inlined};
use super::q8_cache::{self, Part};
use super::quantize::Quantize;
use super::repack::decode_row;
use crate::caches::Line;
use crate::frame::{Frame, Origin};
use crate::plan::{Action, Buffer, Home, Instruction, Stage};
use crate::region::Region;
use crate::simd::{LANES, Pair, Simd, vectorized};
use crate::tile::TILE_ROWS;
use crate::weights::tile_bytes;

pub fn run<S: Simd>(s: S, quantize: Quantize<S>, frame: &Frame<'_>, stage: &Stage) {
    let origins = frame.origins(stage.rows);
    frame.pool.run(origins.len(), &|rows, thread| {
        for index in rows {
            let row = Row { frame, origin: origins[index], index, thread };
            stage.instructions.iter().for_each(|instruction| row.execute(s, quantize, instruction));
        }
    });
}

struct Row<'a> {
    frame: &'a Frame<'a>,
    origin: Origin,
    index: usize,
    thread: usize,
}

impl Row<'_> {
    fn locate(&self, buffer: Buffer, row: usize) -> (&Region, usize) {
        let memory = self.frame.memory;
        match buffer.home {
            Home::Arena => (&memory.arena, buffer.start + row * buffer.width),
            Home::Thread => (&memory.scratch, buffer.start + self.thread * memory.thread_words),
            Home::Weights => (&self.frame.weights.region, buffer.start),
        }
    }

    fn execute<S: Simd>(&self, s: S, quantize: Quantize<S>, instruction: &Instruction) {
        let graph = self.frame.graph;
        let selects =
            matches!(instruction.action, Action::Node(id) if matches!(graph[id].op, Op::SelectOutputs));
        let input = |index: usize| {
            instruction.inputs.get(index).map_or(&[][..], |&buffer| {
                let (region, start) =
                    self.locate(buffer, if selects { self.origin.token_row } else { self.index });
                // SAFETY: an earlier stage wrote the row, or this thread did, and it is not the output.
                unsafe { region.get(start, buffer.width) }
            })
        };
        let (x, y) = (input(0), input(1));
        let (region, start) = self.locate(instruction.output, self.index);
        // SAFETY: this thread alone has the row, and the plan keeps an output clear of live values.
        let out = unsafe { region.get_mut(start, instruction.output.width) };
        match &instruction.action {
            Action::Node(id) => self.operate(s, &graph[*id], x, y, out),
            Action::Angles(rope) => angles(rope, self.origin.position, out),
            Action::Quantize(block_type, _) => quantize(s, *block_type, x, bytemuck::cast_slice_mut(out)),
            Action::Copy => out.copy_from_slice(x),
        }
    }

    fn operate<S: Simd>(&self, s: S, node: &Node, x: &[f32], y: &[f32], out: &mut [f32]) {
        let graph = self.frame.graph;
        let (dim, shape_of) = (node.shape.dim, |input: usize| graph[node.inputs[input]].shape);
        match &node.op {
            Op::Lookup(table) => self.look_up(s, *table, out),
            Op::SelectOutputs => out.copy_from_slice(x),
            Op::Input => out.copy_from_slice(&self.frame.handed_over[self.origin.token_row * dim..][..dim]),
            Op::Slice { start } => {
                for (x, out) in x.chunks_exact(shape_of(0).dim).zip(out.chunks_exact_mut(dim)) {
                    out.copy_from_slice(&x[*start..][..dim]);
                }
            }
            Op::Concat => {
                let heads = x.chunks_exact(shape_of(0).dim).zip(y.chunks_exact(shape_of(1).dim));
                for ((x, y), out) in heads.zip(out.chunks_exact_mut(dim)) {
                    out[..x.len()].copy_from_slice(x);
                    out[x.len()..].copy_from_slice(y);
                }
            }
            Op::Unary(function) => unary(s, *function, x, out),
            Op::Binary(function) => binary(s, *function, dim, x, (y, shape_of(1)), out),
            Op::Sum => sums(s, x, out),
            Op::RmsNorm { epsilon } => rms_norm(s, *epsilon, dim, x, out),
            Op::Softmax => softmax(s, dim, x, out),
            Op::Rope(rope) => turn(s, rope, dim, x, y, out),
            Op::TopK => top_k(x, out),
            Op::Take => out.iter_mut().zip(y).for_each(|(out, &place)| *out = x[place as usize]),
            Op::Mix => mix(s, x, y, out),
            Op::Append(cache) => self.append(s, *cache, x, y),
            op => unreachable!("{} is not row work", op.name()),
        }
    }

    /// A table that is also the output head is read from its tiles, so that one copy is resident.
    fn look_up<S: Simd>(&self, s: S, id: WeightId, out: &mut [f32]) {
        let (table, row) = (&self.frame.graph[id], self.origin.token as usize);
        let Some(tiles) = self.frame.weights.tiles(self.frame.graph, id, 0) else {
            return table.decode_row(0, row, out);
        };
        let tile = &tiles[row / TILE_ROWS * tile_bytes(table)..][..tile_bytes(table)];
        decode_row(Pair(s), table.block_type, tile, row % TILE_ROWS, out);
    }

    fn append<S: Simd>(&self, s: S, id: CacheId, keys: &[f32], values: &[f32]) {
        let Frame { graph, memory, spans, .. } = self.frame;
        let (cache, Origin { span, position, .. }) = (&graph[id], self.origin);
        let page = spans[span].pages[cache.pool][position / PAGE_TOKENS];
        let slot = position % PAGE_TOKENS;
        vectorized!(s, {
            for (head, keys) in keys.chunks_exact(cache.key_dim).enumerate() {
                let first = memory.layout.parts(id, page, head)[0].start;
                if cache.key_type == BlockType::Q8_0 {
                    // SAFETY: no other row has this position, and attention is a later stage.
                    unsafe { q8_cache::append(&memory.caches, first, Part::Keys, slot, keys) };
                    continue;
                }
                for (index, keys) in keys.chunks(LANES).enumerate() {
                    for (lane, half) in to_f16(s, keys).into_iter().enumerate().take(keys.len()) {
                        let at = (first + index * LANES + lane) * TILE_ROWS + slot;
                        // SAFETY: no other row has this position, and attention is a later stage.
                        unsafe { memory.caches.get_mut(at, 1)[0] = half };
                    }
                }
            }
            for (head, values) in values.chunks_exact(cache.value_dim).enumerate() {
                let first = memory.layout.parts(id, page, head)[1].start;
                if cache.value_type == BlockType::Q8_0 {
                    // SAFETY: as for the keys.
                    unsafe { q8_cache::append(&memory.caches, first, Part::Values, slot, values) };
                    continue;
                }
                for (tile, values) in values.chunks(TILE_ROWS).enumerate() {
                    let (low, high) = values.split_at(values.len().min(LANES));
                    let line: Line = bytemuck::cast([to_f16(s, low), to_f16(s, high)]);
                    // SAFETY: as for the keys.
                    unsafe { memory.caches.get_mut(first + tile * PAGE_TOKENS + slot, 1)[0] = line };
                }
            }
        });
    }
}

#[inline(always)]
fn to_f16<S: Simd>(s: S, values: &[f32]) -> [u16; LANES] {
    s.round_to_f16(match values.first_chunk() {
        Some(whole) => s.load(whole),
        None => math::load_partial(s, values, 0.0),
    })
}

fn unary<S: Simd>(s: S, function: Unary, x: &[f32], out: &mut [f32]) {
    vectorized!(s, {
        match function {
            Unary::Affine { scale, offset } => each(x, out, |x| x * scale + offset),
            Unary::AtLeast(floor) => each(x, out, |x| if x < floor { floor } else { x }),
            Unary::Cap(cap) => math::map(s, x, out, inlined!(|x| math::soft_cap(s, x, cap))),
            Unary::Gelu => math::map(s, x, out, inlined!(|x| math::gelu(s, x))),
            Unary::Sigmoid => math::map(s, x, out, inlined!(|x| math::gated(s, s.splat(1.0), x))),
            Unary::Silu => math::map(s, x, out, inlined!(|x| math::gated(s, x, x))),
            Unary::Softplus => each(x, out, |x| x.max(0.0) + (-x.abs()).exp().ln_1p()),
            Unary::Sqrt => each(x, out, f32::sqrt),
        }
    });
}

#[inline(always)]
fn each(x: &[f32], out: &mut [f32], function: impl Fn(f32) -> f32) {
    for (out, &x) in out.iter_mut().zip(x) {
        *out = function(x);
    }
}

fn binary<S: Simd>(s: S, function: Binary, dim: usize, x: &[f32], y: (&[f32], Shape), out: &mut [f32]) {
    vectorized!(s, {
        match function {
            Binary::Add => broadcast(dim, x, y, out, |x, y| x + y),
            Binary::Sub => broadcast(dim, x, y, out, |x, y| x - y),
            Binary::Mul => broadcast(dim, x, y, out, |x, y| x * y),
            Binary::Div => broadcast(dim, x, y, out, |x, y| x / y),
        }
    });
}

#[inline(always)]
fn broadcast(
    dim: usize,
    x: &[f32],
    (y, shape): (&[f32], Shape),
    out: &mut [f32],
    combine: impl Fn(f32, f32) -> f32,
) {
    for ((x, out), y) in
        x.chunks_exact(dim).zip(out.chunks_exact_mut(dim)).zip(y.chunks_exact(shape.dim).cycle())
    {
        if let [y] = *y {
            each(x, out, |x| combine(x, y));
        } else {
            for ((out, &x), &y) in out.iter_mut().zip(x).zip(y) {
                *out = combine(x, y);
            }
        }
    }
}

fn sums<S: Simd>(s: S, x: &[f32], out: &mut [f32]) {
    vectorized!(s, {
        for (x, out) in x.chunks_exact(x.len() / out.len()).zip(out) {
            *out = math::sum(s, x);
        }
    });
}

fn rms_norm<S: Simd>(s: S, epsilon: f32, dim: usize, x: &[f32], out: &mut [f32]) {
    vectorized!(s, {
        for (x, out) in x.chunks_exact(dim).zip(out.chunks_exact_mut(dim)) {
            let scale = (math::sum_of_squares(s, x) / dim as f32 + epsilon).sqrt().recip();
            each(x, out, |x| x * scale);
        }
    });
}

fn softmax<S: Simd>(s: S, dim: usize, x: &[f32], out: &mut [f32]) {
    vectorized!(s, {
        for (x, out) in x.chunks_exact(dim).zip(out.chunks_exact_mut(dim)) {
            let most = s.splat(math::max(s, x));
            math::map(s, x, out, inlined!(|x| math::exp(s, s.sub(x, most))));
            let total = math::sum(s, out);
            for out in out {
                *out /= total;
            }
        }
    });
}

fn angles(rope: &Rope, position: usize, out: &mut [f32]) {
    let (cosines, sines) = out.split_at_mut(rope.frequencies.len());
    for ((&frequency, cosine), sine) in rope.frequencies.iter().zip(cosines).zip(sines) {
        // Far positions have angles that an f32 holds only to a hundredth of a turn.
        let turns = position as f64 * f64::from(frequency) / TAU;
        let (y, x) = (((turns - turns as i64 as f64) * TAU) as f32).sin_cos();
        (*cosine, *sine) = (x * rope.magnitude, y * rope.magnitude);
    }
}

fn turn<S: Simd>(s: S, rope: &Rope, dim: usize, x: &[f32], angles: &[f32], out: &mut [f32]) {
    let pairs = rope.frequencies.len();
    if 2 * pairs < dim {
        out.copy_from_slice(x);
    }
    vectorized!(s, {
        let (cosines, sines) = (&angles[..pairs], &angles[pairs..][..pairs]);
        let turned =
            |i: usize, a: f32, b: f32| [a * cosines[i] - b * sines[i], a * sines[i] + b * cosines[i]];
        for (x, out) in x.chunks_exact(dim).zip(out.chunks_exact_mut(dim)) {
            let (x, out) = (&x[rope.start..], &mut out[rope.start..]);
            if rope.pairing == Pairing::Adjacent {
                let (x, out) = (&x.as_chunks::<2>().0[..pairs], &mut out.as_chunks_mut().0[..pairs]);
                for i in 0..pairs {
                    out[i] = turned(i, x[i][0], x[i][1]);
                }
            } else {
                let ((a, b), (out_a, out_b)) = (x.split_at(pairs), out.split_at_mut(pairs));
                let (b, out_b) = (&b[..pairs], &mut out_b[..pairs]);
                for i in 0..pairs {
                    [out_a[i], out_b[i]] = turned(i, a[i], b[i]);
                }
            }
        }
    });
}

/// An insertion sort of the best so far, which most values fail to enter.
fn top_k(x: &[f32], places: &mut [f32]) {
    let k = places.len();
    for (place, &value) in x.iter().enumerate() {
        let mut rank = place.min(k);
        while rank > 0 && value > x[places[rank - 1] as usize] {
            if rank < k {
                places[rank] = places[rank - 1];
            }
            rank -= 1;
        }
        if rank < k {
            places[rank] = place as f32;
        }
    }
}

fn mix<S: Simd>(s: S, x: &[f32], weights: &[f32], out: &mut [f32]) {
    out.fill(0.0);
    vectorized!(s, {
        for (x, weight) in x.chunks_exact(out.len()).zip(weights) {
            for (out, x) in out.iter_mut().zip(x) {
                *out += x * weight;
            }
        }
    });
}
