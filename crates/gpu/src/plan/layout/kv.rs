//! The paged KV cache and the recurrent state.

use dacapo_gguf::BlockType;
use dacapo_graph::{CacheId, CachePart, Graph, KvCache, Limits, PAGE_TOKENS, StateId};

use crate::plan::region::{Cursor, Pointer, Region};
use crate::plan::row_ir::CacheEntry;

pub struct CacheLayout {
    caches: Vec<Pointer>,
    states: Vec<Pointer>,
    pub bytes: usize,
}

impl CacheLayout {
    pub fn new(graph: &Graph, limits: &Limits) -> Self {
        let mut cursor = Cursor::new(Region::Caches);
        // In training a cache is a buffer like any other, which lives only while a layer needs it.
        let lasting = graph.caches.iter().filter(|_| graph.parameters.is_empty());
        let caches = lasting.map(|cache| cursor.take(Self::bytes_of(cache, limits))).collect();
        let states = graph.states.iter().map(|len| cursor.take(4 * limits.state_slots * len)).collect();
        Self { caches, states, bytes: cursor.bytes }
    }

    /// Where each cache or state starts.
    pub fn starts(&self) -> Vec<usize> {
        self.caches.iter().chain(&self.states).map(|start| start.offset).collect()
    }

    pub fn bytes_of(cache: &KvCache, limits: &Limits) -> usize {
        limits.pages[cache.pool] * PAGE_TOKENS * cache.entry_bytes()
    }

    pub fn cache(&self, id: CacheId) -> Pointer {
        self.caches[id.0]
    }

    pub fn state(&self, id: StateId) -> Pointer {
        self.states[id.0]
    }

    /// Where a part is in each cache or state, and its bytes there. Saved prompts hold these bytes, so a new order
    /// within them needs a new [`CacheAccess::layout`](dacapo_graph::CacheAccess::layout).
    pub fn ranges(&self, graph: &Graph, part: CachePart) -> Vec<(Pointer, usize)> {
        let nth = |start: &Pointer, number: u32, bytes: usize| (start.plus(number as usize * bytes), bytes);
        match part {
            CachePart::Page { pool, page } => {
                let caches = self.caches.iter().zip(&graph.caches).filter(|(_, cache)| cache.pool == pool);
                caches.map(|(start, cache)| nth(start, page, PAGE_TOKENS * cache.entry_bytes())).collect()
            }
            CachePart::State(slot) => {
                self.states.iter().zip(&graph.states).map(|(start, len)| nth(start, slot, 4 * len)).collect()
            }
        }
    }
}

/// One head's entry for one token: its key, and then its value if that is stored. All sizes count halves.
pub struct EntryLayout {
    pub total: CacheEntry,
    pub vectors: Vec<EntryVector>,
}

/// The key or the value.
pub struct EntryVector {
    pub dim: usize,
    pub start: usize,
    pub stored: BlockType,
    /// Where its scales start among the entry's, if it is quantized.
    pub first_scale: usize,
}

impl EntryLayout {
    pub fn new(cache: KvCache) -> Self {
        let (mut total, mut vectors) = (CacheEntry { len: 0, scales: 0 }, Vec::new());
        for (stored, dim) in cache.formats() {
            vectors.push(EntryVector { dim, start: total.len, stored, first_scale: total.scales });
            let scales = if stored.is_quantized() { dim / stored.block_len() } else { 0 };
            total.len += stored.bytes_for(dim) / 2 - scales;
            total.scales += scales;
        }
        Self { total, vectors }
    }
}
