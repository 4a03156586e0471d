//! Flash attention. All query heads of a KV head, for a block of tokens, read its cache once.
//!
//! Positions are cut into chunks at fixed boundaries. Each chunk gets a softmax of its own, and the
//! chunks are merged in order. So it changes no bit whether one thread walks the chunks or, as when
//! few tokens attend to a long context, several share them.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::cast;
use dacapo_gguf::BlockType;
use dacapo_graph::{CacheId, Graph, KvCache, Limits, Op, PAGE_TOKENS};

use super::float::{Blocked, F16, accumulate, cover};
use super::math;
use super::q8_cache::{Part, widen};
use crate::caches::{FloatLine, Line, head_lines, key_lines};
use crate::frame::{Frame, Matrix};
use crate::plan::Instruction;
use crate::simd::{Simd, vectorized};
use crate::tile::TILE_ROWS;

const CHUNK_PAGES: usize = 16;
const CHUNK: usize = CHUNK_PAGES * PAGE_TOKENS;
/// A block takes as many tokens as give this many queries.
const BLOCK_QUERIES: usize = 48;
/// The lines of one query's scores. The spare one keeps queries out of each other's cache sets.
const SCORE_LINES: usize = CHUNK_PAGES + 1;
/// There is room to share the chunks of this many tokens at the full context.
const SHARED_TOKENS: usize = 4;

/// Sizes that follow from a layer alone.
#[derive(Clone, Copy)]
struct Sizes {
    /// Query heads for each KV head.
    group: usize,
    block_tokens: usize,
    value_tiles: usize,
    /// A query's result for a chunk: its weighted values, then a line with its [`Softmax`].
    partial_lines: usize,
    /// The f16 tiles of a chunk that the cache does not hold as such: what is quantized, and latent values.
    tile_lines: usize,
}

impl Sizes {
    fn of(cache: &KvCache, heads: usize) -> Self {
        let (group, value_tiles) = (heads / cache.kv_heads, cache.value_dim.div_ceil(TILE_ROWS));
        let keys = if cache.key_type == BlockType::Q8_0 { cache.key_dim * CHUNK_PAGES } else { 0 };
        let values =
            if cache.latent || cache.value_type == BlockType::Q8_0 { value_tiles * CHUNK } else { 0 };
        Self {
            group,
            block_tokens: (BLOCK_QUERIES / group).max(1),
            value_tiles,
            partial_lines: value_tiles + 1,
            tile_lines: (keys + values) / 2,
        }
    }
}

#[derive(Default)]
pub struct AttentionNeeds {
    pub thread_words: usize,
    pub partial_words: usize,
}

impl AttentionNeeds {
    pub fn of(graph: &Graph, limits: &Limits) -> Self {
        let mut needs = Self::default();
        for node in &graph.nodes {
            let Op::Attention { cache, .. } = node.op else { continue };
            let sizes = Sizes::of(&graph[cache], node.shape.heads);
            let lines =
                sizes.block_tokens * sizes.group * (1 + SCORE_LINES + sizes.partial_lines) + sizes.tile_lines;
            let partials =
                SHARED_TOKENS.min(limits.tokens) * node.shape.heads * limits.context.div_ceil(CHUNK);
            needs.thread_words = needs.thread_words.max(lines * TILE_ROWS);
            needs.partial_words = needs.partial_words.max(partials * sizes.partial_lines * TILE_ROWS);
        }
        needs
    }
}

/// Consecutive rows of one span.
pub struct QueryBlock {
    span: usize,
    first_row: usize,
    positions: Range<usize>,
}

/// The largest score so far, and the sum of the exponentials of all scores less it.
type Softmax = [f32; 2];

pub fn run<S: Simd>(s: S, frame: &Frame<'_>, instruction: &Instruction, blocks: &mut Vec<QueryBlock>) {
    let node = frame.node(instruction);
    let Op::Attention { cache: id, scale, cap } = node.op else { unreachable!("not attention") };
    let (cache, memory) = (&frame.graph[id], frame.memory);
    let sizes = Sizes::of(cache, node.shape.heads);
    let layer =
        Layer { s, frame, instruction, id, cache, sizes, scale, cap, queries: frame.input(instruction, 0) };

    blocks.clear();
    let mut first_row = 0;
    for rows in frame.origins(node.rows).chunk_by(|a, b| a.span == b.span) {
        for rows in rows.chunks(sizes.block_tokens) {
            let positions = rows[0].position..rows[0].position + rows.len();
            blocks.push(QueryBlock { span: rows[0].span, first_row, positions });
            first_row += rows.len();
        }
    }
    let items = cache.kv_heads * blocks.len();
    let item = |index: usize| (&blocks[index % blocks.len()], index / blocks.len());
    let most = |measure: &dyn Fn(&QueryBlock) -> usize| blocks.iter().map(measure).max().unwrap_or(0);
    let chunks = most(&|block| layer.chunks(block).len());
    let partial_lines = most(&|block| block.positions.len()) * sizes.group * sizes.partial_lines;
    let threads = frame.pool.threads();
    let share_chunks = threads > 1
        && chunks > 1
        && items < 8 * threads
        && items * chunks * partial_lines * TILE_ROWS <= memory.partial_words;

    let scratch = |thread: usize| {
        let lines = memory.thread_words / TILE_ROWS;
        // SAFETY: each thread has its own part, which it takes once for each call of its work.
        let all: &mut [FloatLine] = unsafe { memory.scratch.get_mut(thread * lines, lines) };
        let (totals, rest) = all.split_at_mut(sizes.block_tokens * sizes.group);
        let (partial, work) = rest.split_at_mut(totals.len() * sizes.partial_lines);
        (totals, partial, work)
    };
    if share_chunks {
        frame.pool.run(items * chunks, &|pieces, thread| {
            let (.., work) = scratch(thread);
            for piece in pieces {
                let (block, head) = item(piece / chunks);
                if let Some(chunk) = layer.chunks(block).nth(piece % chunks) {
                    // SAFETY: each piece is given to one thread.
                    let partial = unsafe { memory.partials.get_mut(piece * partial_lines, partial_lines) };
                    layer.attend(block, head, chunk, work, partial);
                }
            }
        });
    }
    frame.pool.run(items, &|indices, thread| {
        let (totals, own, work) = scratch(thread);
        for index in indices {
            let (block, head) = item(index);
            let totals = &mut bytemuck::cast_slice_mut(totals)[..block.positions.len() * sizes.group];
            totals.fill([f32::NEG_INFINITY, 0.0]);
            for (count, chunk) in layer.chunks(block).enumerate() {
                let partial = if share_chunks {
                    // SAFETY: the job that wrote the partial results has ended.
                    unsafe { memory.partials.get((index * chunks + count) * partial_lines, partial_lines) }
                } else {
                    layer.attend(block, head, chunk, work, own);
                    &*own
                };
                layer.merge(block, head, partial, totals);
            }
        }
    });
}

struct Layer<'a, S> {
    s: S,
    frame: &'a Frame<'a>,
    instruction: &'a Instruction,
    id: CacheId,
    cache: &'a KvCache,
    sizes: Sizes,
    scale: f32,
    cap: Option<f32>,
    queries: Matrix<'a>,
}

impl<'a, S: Simd> Layer<'a, S> {
    fn chunks(&self, block: &QueryBlock) -> Range<usize> {
        self.cache.window.first_seen(block.positions.start) / CHUNK..block.positions.end.div_ceil(CHUNK)
    }

    /// The part of a chunk that any of these positions sees, counted from the chunk's start.
    fn seen(&self, positions: Range<usize>, chunk: usize) -> Range<usize> {
        let within = |position: usize| position.saturating_sub(chunk * CHUNK).min(CHUNK);
        within(self.cache.window.first_seen(positions.start))..within(positions.end)
    }

    /// One head's lines of each page of a chunk, or none for the pages that the block does not see.
    fn pages(&self, block: &QueryBlock, head: usize, chunk: usize) -> [&'a [Line]; CHUNK_PAGES] {
        let (memory, lines) = (self.frame.memory, head_lines(self.cache));
        let table = &self.frame.spans[block.span].pages[self.cache.pool];
        let mut pages = [&[][..]; CHUNK_PAGES];
        for page in pages_of(&self.seen(block.positions.clone(), chunk)) {
            let start = memory.layout.page(self.id, table[chunk * CHUNK_PAGES + page]) + head * lines;
            // SAFETY: only row work writes caches.
            pages[page] = unsafe { memory.caches.get(start, lines) };
        }
        pages
    }

    /// Writes each query's result for one chunk to `partial`.
    fn attend(
        &self,
        block: &QueryBlock,
        head: usize,
        chunk: usize,
        work: &mut [FloatLine],
        partial: &mut [FloatLine],
    ) {
        let Self { s, cache, sizes, .. } = *self;
        let queries = block.positions.len() * sizes.group;
        let (scores, spare) = work.split_at_mut(queries * SCORE_LINES);
        let (seen, stored) = (self.seen(block.positions.clone(), chunk), self.pages(block, head, chunk));
        let pages = pages_of(&seen);

        let [mut keys, mut values] = [[&[][..]; CHUNK_PAGES]; 2];
        let mut spare: &mut [Line] = bytemuck::cast_slice_mut(spare);
        let mut take = |lines: usize| spare.split_off_mut(..lines).expect("the scratch holds a chunk");
        for page in pages.clone() {
            (keys[page], values[page]) = stored[page].split_at(key_lines(cache));
            if cache.key_type == BlockType::Q8_0 {
                let out = take(cache.key_dim);
                widen(s, Part::Keys, keys[page], out);
                keys[page] = out;
            }
            if cache.latent {
                let out = take(sizes.value_tiles * PAGE_TOKENS);
                transpose(s, &keys[page][..cache.value_dim], out);
                values[page] = out;
            } else if cache.value_type == BlockType::Q8_0 {
                let out = take(cache.value_dim);
                widen(s, Part::Values, values[page], out);
                values[page] = out;
            }
        }

        cover(&mut Scores { layer: self, block, head, keys, ahead: values, scores }, pages.clone(), queries);
        let rows = scores.chunks_exact_mut(SCORE_LINES).zip(partial.chunks_exact_mut(sizes.partial_lines));
        for (query, (scores, partial)) in rows.enumerate() {
            let position = block.positions.start + query / sizes.group;
            let own = self.seen(position..position + 1, chunk);
            let softmax = self.exponentiate(scores, pages.clone(), own);
            partial[sizes.value_tiles][..2].copy_from_slice(&softmax);
        }
        let ahead = self.pages(block, head, chunk + 1);
        let scores = scores.as_flattened();
        cover(
            &mut Weighted { s, sizes, seen, values, ahead, scores, partial },
            0..sizes.value_tiles,
            queries,
        );
    }

    /// Turns one query's products with `pages` into weights, which are zero outside `seen`.
    fn exponentiate(&self, scores: &mut [FloatLine], pages: Range<usize>, seen: Range<usize>) -> Softmax {
        let Self { s, scale, cap, .. } = *self;
        let (start, scores) = (pages.start * PAGE_TOKENS, scores[pages].as_flattened_mut());
        if seen.is_empty() {
            scores.fill(0.0);
            return [f32::NEG_INFINITY, 0.0];
        }
        vectorized!(s, {
            for score in scores.as_chunks_mut().0 {
                let scaled = s.mul(s.load(score), s.splat(scale));
                *score = s.lanes(match cap {
                    Some(cap) => math::soft_cap(s, scaled, cap),
                    None => scaled,
                });
            }
            scores[..seen.start - start].fill(f32::NEG_INFINITY);
            scores[seen.end - start..].fill(f32::NEG_INFINITY);
            let (most, mut total) = (math::max(s, scores), s.splat(0.0));
            for score in scores.as_chunks_mut().0 {
                let weight = math::exp(s, s.sub(s.load(score), s.splat(most)));
                (*score, total) = (s.lanes(weight), s.add(total, weight));
            }
            [most, math::sum_lanes(s, total)]
        })
    }

    /// Folds a chunk into the output, which is at all times the attention to the chunks so far.
    fn merge(&self, block: &QueryBlock, head: usize, partial: &[FloatLine], totals: &mut [Softmax]) {
        let Self { s, cache, sizes, .. } = *self;
        vectorized!(s, {
            for (query, (total, partial)) in
                totals.iter_mut().zip(partial.chunks_exact(sizes.partial_lines)).enumerate()
            {
                let [most, sum, ..] = partial[sizes.value_tiles];
                if sum == 0.0 {
                    continue;
                }
                let row = block.first_row + query / sizes.group;
                let slot = (row * cache.kv_heads + head) * sizes.group + query % sizes.group;
                // SAFETY: each KV head of each block is given to one thread.
                let out =
                    unsafe { self.frame.output(self.instruction, slot * cache.value_dim, cache.value_dim) };
                if total[1] == 0.0 {
                    out.fill(0.0);
                }
                let top = most.max(total[0]);
                let (old, new) = (total[1] * (total[0] - top).exp(), (most - top).exp());
                *total = [top, old + new * sum];
                let (old, new) = (old / total[1], new / total[1]);
                for (out, value) in out.iter_mut().zip(partial.as_flattened()) {
                    *out = *out * old + value * new;
                }
            }
        });
    }
}

fn pages_of(positions: &Range<usize>) -> Range<usize> {
    positions.start / PAGE_TOKENS..positions.end.div_ceil(PAGE_TOKENS)
}

/// From a page of keys to a page of values.
fn transpose<S: Simd>(s: S, keys: &[Line], values: &mut [Line]) {
    vectorized!(s, {
        for (keys, values) in keys.chunks(TILE_ROWS).zip(values.as_chunks_mut::<PAGE_TOKENS>().0) {
            for (dimension, line) in keys.iter().enumerate() {
                for position in 0..PAGE_TOKENS {
                    values[position][dimension] = line[position];
                }
            }
        }
    });
}

/// Queries times keys. A tile is a page.
struct Scores<'a, S> {
    layer: &'a Layer<'a, S>,
    block: &'a QueryBlock,
    head: usize,
    keys: [&'a [Line]; CHUNK_PAGES],
    /// What to fetch meanwhile.
    ahead: [&'a [Line]; CHUNK_PAGES],
    scores: &'a mut [FloatLine],
}

impl<S: Simd> Blocked for Scores<'_, S> {
    fn block<const TILES: usize, const INPUTS: usize>(&mut self, page: usize, first: usize) {
        let Layer { s, cache, sizes: Sizes { group, .. }, queries, .. } = *self.layer;
        let keys = from_fn(|i| &self.keys[page + i][..cache.key_dim]);
        let ahead = from_fn(|i| self.ahead[page + i].as_ptr());
        let queries = from_fn(|i| {
            let (row, head) =
                (self.block.first_row + (first + i) / group, self.head * group + (first + i) % group);
            queries.part(row, head * cache.key_dim, cache.key_dim)
        });
        vectorized!(s, {
            let mut sums = [[[s.splat(0.0); 2]; TILES]; INPUTS];
            accumulate::<S, F16, TILES, INPUTS>(s, &mut sums, keys, queries, ahead);
            for (query, sums) in sums.into_iter().enumerate() {
                for (tile, sums) in sums.into_iter().enumerate() {
                    self.scores[(first + query) * SCORE_LINES + page + tile] = cast(sums);
                }
            }
        });
    }
}

/// Weights times values. A tile is 16 dimensions, spread over the pages.
struct Weighted<'a, S> {
    s: S,
    sizes: Sizes,
    seen: Range<usize>,
    values: [&'a [Line]; CHUNK_PAGES],
    /// What to fetch meanwhile.
    ahead: [&'a [Line]; CHUNK_PAGES],
    scores: &'a [f32],
    partial: &'a mut [FloatLine],
}

impl<S: Simd> Blocked for Weighted<'_, S> {
    fn block<const TILES: usize, const INPUTS: usize>(&mut self, first_tile: usize, first: usize) {
        const ROW: usize = SCORE_LINES * TILE_ROWS;
        let (s, scores) = (self.s, &self.scores[first * ROW..][..INPUTS * ROW]);
        vectorized!(s, {
            let mut sums = [[[s.splat(0.0); 2]; TILES]; INPUTS];
            for page in pages_of(&self.seen) {
                // The rest of a page may hold anything, and even a weight of zero would pass on a NaN.
                let start = self.seen.start.max(page * PAGE_TOKENS);
                let len = self.seen.end.min((page + 1) * PAGE_TOKENS) - start;
                let line = |tile: usize| (first_tile + tile) * PAGE_TOKENS + start % PAGE_TOKENS;
                let values = from_fn(|tile| &self.values[page][line(tile)..][..len]);
                let next = if self.ahead[page].is_empty() { self.values[page] } else { self.ahead[page] };
                let ahead = from_fn(|tile| next.as_ptr().wrapping_add(line(tile)));
                let weights = from_fn(|query| &scores[query * ROW + start..][..len]);
                accumulate::<S, F16, TILES, INPUTS>(s, &mut sums, values, weights, ahead);
            }
            for (query, sums) in sums.into_iter().enumerate() {
                for (tile, sums) in sums.into_iter().enumerate() {
                    self.partial[(first + query) * self.sizes.partial_lines + first_tile + tile] = cast(sums);
                }
            }
        });
    }
}
