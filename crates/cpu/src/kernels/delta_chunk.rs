//! The delta net for a chunk of tokens at once: three multiply-adds for each value of the state and
//! token instead of the recurrence's four, and one store of the state instead of one for each token.
//!
//! With `g[i]` the decay from the chunk's start to token `i`, and `D[i][j]` that from `j` to `i`:
//!
//! ```text
//! u[i] = beta[i] (v[i] - g[i] k[i] S - sum over j <  i of D[i][j] (k[i] . k[j]) u[j])
//! o[i] =                 g[i] q[i] S + sum over j <= i of D[i][j] (q[i] . k[j]) u[j]
//! S'   = g[last] S + sum over j of k[j]' D[last][j] u[j]
//! ```
//!
//! `u` is found by substitution, which nearly repeated keys trouble no more than the recurrence.

use bytemuck::{Zeroable, cast};

use super::float::Column;
use crate::caches::FloatLine;
use crate::simd::Simd;
use crate::tile::TILE_ROWS;

/// One line holds a value for each token.
pub const TOKENS: usize = TILE_ROWS;
const MAX_KEY_DIM: usize = 256;
/// The rows of a product that are summed in registers together.
const BLOCK: usize = 4;
/// Smaller decays count as zero, since subnormal numbers are slow.
const NEGLIGIBLE: f32 = 1e-20;

/// One token's inputs to one head, apart from its values.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub decay: f32,
    pub beta: f32,
}

/// What all strips of a head's state have in common.
#[repr(align(64))]
pub struct Chunk {
    /// The keys, transposed.
    keys: [FloatLine; MAX_KEY_DIM],
    /// `D[i][j] (k[i] . k[j])` and `D[i][j] (q[i] . k[j])`.
    mixing: [[FloatLine; 2]; TOKENS],
    /// `g`, and the last row of `D`.
    from_start: FloatLine,
    to_end: FloatLine,
}

impl Chunk {
    pub fn handles(key_dim: usize) -> bool {
        key_dim <= MAX_KEY_DIM && key_dim.is_multiple_of(BLOCK)
    }

    pub fn new() -> Self {
        let line = FloatLine::zeroed();
        Self { keys: [line; MAX_KEY_DIM], mixing: [[line; 2]; TOKENS], from_start: line, to_end: line }
    }

    #[inline(always)]
    pub fn prepare<S: Simd>(&mut self, s: S, tokens: &[Token<'_>; TOKENS]) {
        let keys = &mut self.keys[..tokens[0].key.len()];
        for (index, token) in tokens.iter().enumerate() {
            for (line, &key) in keys.iter_mut().zip(token.key) {
                line[index] = key;
            }
        }
        // Products of decays, unlike differences of summed logarithms, lose nothing after a strong one.
        let (mut from_start, mut decays) = (1.0, FloatLine::zeroed());
        for (index, (token, overlaps)) in tokens.iter().zip(read(s, tokens, keys)).enumerate() {
            from_start = flushed(from_start * token.decay);
            self.from_start[index] = from_start;
            for decay in &mut decays {
                *decay = flushed(*decay * token.decay);
            }
            decays[index] = 1.0;
            let decays: Column<S> = cast(decays);
            for (mixing, overlap) in self.mixing[index].iter_mut().zip(overlaps) {
                *mixing = cast([s.mul(overlap[0], decays[0]), s.mul(overlap[1], decays[1])]);
            }
        }
        self.to_end = decays;
    }

    /// Advances a strip of the state. `lines` holds each token's values, and then its output.
    #[inline(always)]
    pub fn apply<S: Simd>(
        &self,
        s: S,
        tokens: &[Token<'_>; TOKENS],
        strip: &mut [FloatLine],
        lines: &mut [FloatLine; TOKENS],
    ) {
        let mut changes = [FloatLine::zeroed(); TOKENS];
        for (index, [by_key, by_query]) in read(s, tokens, strip).into_iter().enumerate() {
            let ([of_key, of_query], decay) = (&self.mixing[index], self.from_start[index]);
            let (mut recalled, mut out) = (scaled(s, by_key, decay), scaled(s, by_query, decay));
            for earlier in 0..index {
                recalled = add_scaled(s, recalled, cast(changes[earlier]), of_key[earlier]);
                out = add_scaled(s, out, cast(changes[earlier]), of_query[earlier]);
            }
            let change = scaled(s, add_scaled(s, cast(lines[index]), recalled, -1.0), tokens[index].beta);
            changes[index] = cast(change);
            lines[index] = cast(add_scaled(s, out, change, of_query[index]));
        }
        for (change, decay) in changes.iter_mut().zip(self.to_end) {
            *change = cast(scaled(s, cast(*change), decay));
        }
        for (state, keys) in strip.as_chunks_mut::<BLOCK>().0.iter_mut().zip(self.keys.as_chunks::<BLOCK>().0)
        {
            let mut sums = [Column::<S>::zeroed(); BLOCK];
            for (sum, line) in sums.iter_mut().zip(&*state) {
                *sum = scaled(s, cast(*line), self.from_start[TOKENS - 1]);
            }
            let sums = add_product(s, sums, [&keys[0], &keys[1], &keys[2], &keys[3]], &changes);
            for (line, sum) in state.iter_mut().zip(sums) {
                *line = cast(sum);
            }
        }
    }
}

#[inline(always)]
fn flushed(decay: f32) -> f32 {
    if decay < NEGLIGIBLE { 0.0 } else { decay }
}

/// Each token's key and query, times `matrix`.
#[inline(always)]
fn read<S: Simd>(s: S, tokens: &[Token<'_>; TOKENS], matrix: &[FloatLine]) -> [[Column<S>; 2]; TOKENS] {
    let mut all = [[Column::<S>::zeroed(); 2]; TOKENS];
    for (out, [first, second]) in
        all.as_flattened_mut().as_chunks_mut().0.iter_mut().zip(tokens.as_chunks().0)
    {
        *out = add_product(s, Zeroable::zeroed(), [first.key, first.query, second.key, second.query], matrix);
    }
    all
}

#[inline(always)]
fn add_product<S: Simd>(
    s: S,
    mut sums: [Column<S>; BLOCK],
    [a, b, c, d]: [&[f32]; BLOCK],
    matrix: &[FloatLine],
) -> [Column<S>; BLOCK] {
    let len = matrix.len();
    let rows = [&a[..len], &b[..len], &c[..len], &d[..len]];
    for (inner, line) in matrix.iter().enumerate() {
        for (sum, row) in sums.iter_mut().zip(rows) {
            *sum = add_scaled(s, *sum, cast(*line), row[inner]);
        }
    }
    sums
}

#[inline(always)]
fn scaled<S: Simd>(s: S, column: Column<S>, factor: f32) -> Column<S> {
    [s.mul(column[0], s.splat(factor)), s.mul(column[1], s.splat(factor))]
}

#[inline(always)]
fn add_scaled<S: Simd>(s: S, sum: Column<S>, column: Column<S>, factor: f32) -> Column<S> {
    [s.mul_add(column[0], s.splat(factor), sum[0]), s.mul_add(column[1], s.splat(factor), sum[1])]
}
