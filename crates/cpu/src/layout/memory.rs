//! An executor's memory. It is reserved once, and never grows.

use dacapo_graph::Result;

use crate::sys::region::Region;

const WORD: usize = size_of::<f32>();

#[derive(Clone, Copy, Default)]
pub struct MemorySizes {
    pub arena_words: usize,
    /// The scratch of one thread.
    pub thread_words: usize,
    pub partial_words: usize,
    pub cache_bytes: usize,
    pub state_bytes: usize,
}

impl MemorySizes {
    /// Enough for either of two plans.
    pub fn max(self, other: Self) -> Self {
        Self {
            arena_words: self.arena_words.max(other.arena_words),
            thread_words: self.thread_words.max(other.thread_words),
            partial_words: self.partial_words.max(other.partial_words),
            cache_bytes: self.cache_bytes.max(other.cache_bytes),
            state_bytes: self.state_bytes.max(other.state_bytes),
        }
    }

    pub fn scratch_bytes(self, threads: usize) -> usize {
        let words = self.arena_words.saturating_add(threads * self.thread_words + self.partial_words);
        words.saturating_mul(WORD)
    }
}

pub struct Memory {
    pub sizes: MemorySizes,
    /// The values that pass from one stage to another.
    pub arena: Region,
    /// Each thread's scratch, end to end.
    pub scratch: Region,
    /// The partial results of split-KV attention.
    pub partials: Region,
    pub caches: Region,
    pub states: Region,
}

impl Memory {
    pub fn reserve(sizes: MemorySizes, threads: usize) -> Result<Self> {
        Ok(Self {
            sizes,
            arena: Region::new(sizes.arena_words.saturating_mul(WORD))?,
            scratch: Region::new(threads * sizes.thread_words * WORD)?,
            partials: Region::new(sizes.partial_words * WORD)?,
            caches: Region::new(sizes.cache_bytes)?,
            states: Region::new(sizes.state_bytes)?,
        })
    }

    pub fn prefault(&mut self) {
        let Self { arena, scratch, partials, caches, states, .. } = self;
        [arena, scratch, partials, caches, states].into_iter().for_each(Region::prefault);
    }
}
