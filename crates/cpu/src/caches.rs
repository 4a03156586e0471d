//! Where keys, values and recurrent states live.
//!
//! A page holds all its pool's layers together, so resident memory grows with the pages in use even
//! when the system hands out huge pages. Within it, each KV head has its keys and then its values,
//! both as f16 tiles: keys with a lane for each position, values with a lane for each of 16 dimensions.
//! Either may be Q8_0 instead, as `kernels/q8_cache.rs` lays it out.

use dacapo_gguf::BlockType;
use dacapo_graph::{CacheId, Graph, KvCache, Limits, Op, PAGE_TOKENS, StateId};

use crate::tile::TILE_ROWS;

const _: () = assert!(PAGE_TOKENS == TILE_ROWS, "a page of keys is one tile");

/// One column of an f16 tile.
pub type Line = [u16; TILE_ROWS];
/// One column of an f32 tile.
pub type FloatLine = [f32; TILE_ROWS];

/// Pages that are a multiple of twice this apart would compete for the same few sets of a cache.
const STAGGER_LINES: usize = 8192 / size_of::<Line>();

struct Placed {
    start: usize,
    /// From one page or slot to the next.
    stride: usize,
}

pub struct CacheLayout {
    /// In [`Line`]s.
    caches: Vec<Placed>,
    /// In [`FloatLine`]s.
    states: Vec<Placed>,
    pub cache_bytes: usize,
    pub state_bytes: usize,
}

/// The lines of one head in one page.
pub fn head_lines(cache: &KvCache) -> usize {
    key_lines(cache)
        + if cache.latent { 0 } else { lines(cache.value_type, cache.value_dim.next_multiple_of(TILE_ROWS)) }
}

/// Those of them that hold keys.
pub fn key_lines(cache: &KvCache) -> usize {
    lines(cache.key_type, cache.key_dim)
}

fn lines(stored: BlockType, dim: usize) -> usize {
    PAGE_TOKENS * stored.bytes_for(dim) / size_of::<Line>()
}

impl CacheLayout {
    pub fn of(graph: &Graph, limits: &Limits) -> Self {
        let mut caches: Vec<_> = graph.caches.iter().map(|_| Placed { start: 0, stride: 0 }).collect();
        let mut lines = 0usize;
        for (pool, &pages) in limits.pages.iter().enumerate() {
            let members = || graph.caches.iter().enumerate().filter(|(_, cache)| cache.pool == pool);
            let mut stride: usize = members().map(|(_, cache)| cache.kv_heads * head_lines(cache)).sum();
            if stride > 8 * STAGGER_LINES && stride.is_multiple_of(2 * STAGGER_LINES) {
                stride += STAGGER_LINES;
            }
            let mut start = lines;
            for (index, cache) in members() {
                caches[index] = Placed { start, stride };
                start = start.saturating_add(cache.kv_heads * head_lines(cache));
            }
            lines = lines.saturating_add(stride.saturating_mul(pages));
        }

        let mut lengths: Vec<_> = graph.states.iter().map(|len| len.div_ceil(TILE_ROWS)).collect();
        for node in &graph.nodes {
            if let Op::DeltaNet { state } = node.op {
                let key_dim = graph[node.inputs[0]].shape.dim;
                lengths[state.0] = node.shape.heads * node.shape.dim.div_ceil(TILE_ROWS) * key_dim;
            }
        }
        let stride: usize = lengths.iter().sum();
        let starts = lengths.iter().scan(0, |next, len| Some(std::mem::replace(next, *next + len)));
        Self {
            caches,
            states: starts.map(|start| Placed { start, stride }).collect(),
            cache_bytes: lines.saturating_mul(size_of::<Line>()),
            state_bytes: (stride * size_of::<FloatLine>()).saturating_mul(limits.state_slots),
        }
    }

    /// The first [`Line`] of a cache's page.
    #[inline(always)]
    pub fn page(&self, cache: CacheId, page: u32) -> usize {
        self.caches[cache.0].start + page as usize * self.caches[cache.0].stride
    }

    /// The first [`FloatLine`] of a state's slot.
    pub fn slot(&self, state: StateId, slot: u32) -> usize {
        self.states[state.0].start + slot as usize * self.states[state.0].stride
    }
}
