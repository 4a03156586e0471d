//! How many pages each pool of the KV cache needs.

use dacapo_graph::{PAGE_TOKENS, Window};

/// The next prompt usually differs from the previous one only within this many tokens of its end.
pub const REWIND: usize = 256;

/// The pages that a pool needs for `sequences` at once, if a pool without a window has `whole`.
pub fn pool_pages(window: Window, whole: usize, sequences: usize, micro_batch: usize, reuse: bool) -> usize {
    let Window::Last(count) = window else { return whole };
    // Between prompts, the room for a micro-batch keeps the window at the last prompt's end.
    let shared = micro_batch.max(if reuse { count.saturating_add(REWIND + PAGE_TOKENS) } else { 0 });
    whole.min(sequences.saturating_mul(window_pages(count)).saturating_add(shared.div_ceil(PAGE_TOKENS)))
}

/// The pages that a sliding window can touch: it may start and end within a page.
pub fn window_pages(count: usize) -> usize {
    count.div_ceil(PAGE_TOKENS) + 2
}
