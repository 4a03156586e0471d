//! The sizes of an executor's allocations, and where each cache lies.

use dacapo_graph::{CacheId, Graph, Limits, PAGE_TOKENS, StateId};

use crate::plan::launch::{Place, Pointer};

pub const ALIGNMENT: usize = 256;
/// More than any launch counts or signals with.
pub const FLAG_BYTES: usize = 64 << 10;
/// What `Baton` in `pdl.cuh` spreads over.
pub const PREFETCH_TOKEN_BYTES: usize = 8 << 10;

/// Hands out consecutive aligned pieces of one allocation.
#[derive(Clone)]
pub struct Cursor {
    place: Place,
    pub bytes: usize,
}

impl Cursor {
    pub fn new(place: Place) -> Self {
        Self { place, bytes: 0 }
    }

    pub fn take(&mut self, bytes: usize) -> Pointer {
        let start = self.bytes;
        self.bytes = (start + bytes).next_multiple_of(ALIGNMENT);
        self.place.at(start)
    }
}

pub struct CacheLayout {
    caches: Vec<Pointer>,
    states: Vec<Pointer>,
    pub bytes: usize,
}

impl CacheLayout {
    pub fn new(graph: &Graph, limits: &Limits) -> Self {
        let mut cursor = Cursor::new(Place::Caches);
        let caches =
            graph.caches.iter().map(|cache| limits.pages[cache.pool] * PAGE_TOKENS * cache.entry_bytes());
        let caches = caches.map(|bytes| cursor.take(bytes)).collect();
        let states = graph.states.iter().map(|len| cursor.take(4 * limits.state_slots * len)).collect();
        Self { caches, states, bytes: cursor.bytes }
    }

    pub fn cache(&self, id: CacheId) -> Pointer {
        self.caches[id.0]
    }

    pub fn state(&self, id: StateId) -> Pointer {
        self.states[id.0]
    }
}
