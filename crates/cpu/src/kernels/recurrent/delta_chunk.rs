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
//! `u` is found by forward substitution, which is as stable as the recurrence when keys nearly repeat.

use bytemuck::{Zeroable, cast};

use crate::layout::tile::TILE_ROWS;
use crate::simd::{FloatLine, Wide, vectorized};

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

/// What all tiles of a head's state have in common.
#[repr(C, align(64))]
pub struct Chunk {
    /// Each token's key and then its query, end to end. In the step's buffers they lie a large power
    /// of two apart, and evict each other from the caches.
    vectors: [f32; 2 * TOKENS * MAX_KEY_DIM],
    /// The keys, transposed.
    keys: [FloatLine; MAX_KEY_DIM],
    /// `D[i][j] (k[i] . k[j])` and `D[i][j] (q[i] . k[j])`.
    mixing: [[FloatLine; 2]; TOKENS],
    /// `k[i] S` and `q[i] S`, of the tile at hand.
    recalled: [[FloatLine; 2]; TOKENS],
    /// `g`, and the last row of `D`.
    from_start: FloatLine,
    to_end: FloatLine,
    betas: FloatLine,
}

impl Chunk {
    pub fn handles(key_dim: usize) -> bool {
        key_dim <= MAX_KEY_DIM && key_dim.is_multiple_of(BLOCK)
    }

    pub fn new() -> Self {
        let line = FloatLine::zeroed();
        Self {
            vectors: [0.0; _],
            betas: line,
            keys: [line; MAX_KEY_DIM],
            mixing: [[line; 2]; TOKENS],
            recalled: [[line; 2]; TOKENS],
            from_start: line,
            to_end: line,
        }
    }

    #[inline(always)]
    pub fn prepare<S: Wide>(&mut self, s: S, tokens: &[Token<'_>; TOKENS]) {
        let dim = tokens[0].key.len();
        let keys = &mut self.keys[..dim];
        for (index, (token, vectors)) in tokens.iter().zip(self.vectors.chunks_exact_mut(2 * dim)).enumerate()
        {
            vectors[..dim].copy_from_slice(token.key);
            vectors[dim..].copy_from_slice(token.query);
            self.betas[index] = token.beta;
            for (line, &key) in keys.iter_mut().zip(token.key) {
                line[index] = key;
            }
        }
        read(s, &self.vectors, keys, &mut self.mixing);
        // Decays are multiplied, because differences of summed logarithms would lose precision after a strong decay.
        let (mut from_start, mut decays) = (1.0, FloatLine::zeroed());
        for (index, token) in tokens.iter().enumerate() {
            from_start = flushed(from_start * token.decay);
            self.from_start[index] = from_start;
            for decay in &mut decays {
                *decay = flushed(*decay * token.decay);
            }
            decays[index] = 1.0;
            for mixing in &mut self.mixing[index] {
                *mixing = s.lanes(s.mul(s.load(mixing), s.load(&decays)));
            }
        }
        self.to_end = decays;
    }

    /// Advances a tile of the state. `lines` holds each token's values, and then its output.
    #[inline(always)]
    pub fn apply<S: Wide>(&mut self, s: S, tile: &mut [FloatLine], lines: &mut [FloatLine; TOKENS]) {
        let mut changes = [FloatLine::zeroed(); TOKENS];
        read(s, &self.vectors, tile, &mut self.recalled);
        for (index, &[by_key, by_query]) in self.recalled.iter().enumerate() {
            let ([of_key, of_query], decay) = (&self.mixing[index], self.from_start[index]);
            let (mut recalled, mut out) = (scaled(s, cast(by_key), decay), scaled(s, cast(by_query), decay));
            for earlier in 0..index {
                recalled = add_scaled(s, recalled, cast(changes[earlier]), of_key[earlier]);
                out = add_scaled(s, out, cast(changes[earlier]), of_query[earlier]);
            }
            let change = scaled(s, add_scaled(s, cast(lines[index]), recalled, -1.0), self.betas[index]);
            changes[index] = cast(change);
            lines[index] = cast(add_scaled(s, out, change, of_query[index]));
        }
        for (change, decay) in changes.iter_mut().zip(self.to_end) {
            *change = cast(scaled(s, cast(*change), decay));
        }
        for (state, keys) in tile.as_chunks_mut::<BLOCK>().0.iter_mut().zip(self.keys.as_chunks::<BLOCK>().0)
        {
            let mut sums = [s.splat(0.0); BLOCK];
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

/// Multiplies each token's key and query by `matrix`. If it were inlined, its accumulators would spill.
#[inline(never)]
fn read<S: Wide>(s: S, vectors: &[f32], matrix: &[FloatLine], out: &mut [[FloatLine; 2]; TOKENS]) {
    if const { S::MANY_REGISTERS } {
        read_by::<S, { 2 * BLOCK }>(s, vectors, matrix, out.as_flattened_mut());
    } else {
        read_by::<S, BLOCK>(s, vectors, matrix, out.as_flattened_mut());
    }
}

fn read_by<S: Wide, const ROWS: usize>(s: S, vectors: &[f32], matrix: &[FloatLine], out: &mut [FloatLine]) {
    let (dim, blocks) = (matrix.len(), out.as_chunks_mut::<ROWS>().0);
    vectorized!(s, {
        for (out, vectors) in blocks.iter_mut().zip(vectors.chunks_exact(ROWS * dim)) {
            let mut rows = [vectors; ROWS];
            for (index, row) in rows.iter_mut().enumerate() {
                *row = &vectors[index * dim..];
            }
            *out = cast(add_product(s, Zeroable::zeroed(), rows, matrix));
        }
    });
}

#[inline(always)]
fn add_product<S: Wide, const ROWS: usize>(
    s: S,
    mut sums: [S::Floats; ROWS],
    mut rows: [&[f32]; ROWS],
    matrix: &[FloatLine],
) -> [S::Floats; ROWS] {
    let len = matrix.len();
    for row in &mut rows {
        *row = &row[..len];
    }
    for inner in 0..len {
        for (sum, row) in sums.iter_mut().zip(rows) {
            *sum = add_scaled(s, *sum, cast(matrix[inner]), row[inner]);
        }
    }
    sums
}

#[inline(always)]
fn scaled<S: Wide>(s: S, column: S::Floats, factor: f32) -> S::Floats {
    s.mul(column, s.splat(factor))
}

#[inline(always)]
fn add_scaled<S: Wide>(s: S, sum: S::Floats, column: S::Floats, factor: f32) -> S::Floats {
    s.mul_add(column, s.splat(factor), sum)
}
