//! The paged KV cache: the pages and state slots of each sequence, and the prefix cache that shares them.
//!
//! Every whole page is published in the prefix tree as soon as it is computed, and stays there
//! until its room is needed. Recurrent state is one more pool: a slot that stops at the end of a
//! block is published as that block's checkpoint, and the sequence goes on in another slot.

mod pool;
mod prefix;
mod transfer;

use dacapo_graph::{Limits, NO_PAGE, PAGE_TOKENS, StateSlots, Window};

use self::pool::PagePool;
pub use self::prefix::Salt;
use self::prefix::{BlockId, PrefixTree, ROOT, contents};
pub use self::transfer::{Place, Prefix};
use crate::memory::pages::{REWIND, window_pages};

/// Drafts stop at multiples of this, so that a reply's next turn computes no more of it again. Stopping at every page
/// would cut a sixth of short drafts, and most long ones.
const CHECKPOINT_TOKENS: usize = 4 * PAGE_TOKENS;

fn block_start(position: usize) -> usize {
    position - position % PAGE_TOKENS
}

/// The first page that a sequence keeps: enough to resume from the start of its last block.
fn first_kept_page(window: Window, computed: usize) -> usize {
    window.first_seen(block_start(computed)) / PAGE_TOKENS
}

/// A running sequence's pages of the KV cache, and its slots of recurrent state.
pub struct BlockTable {
    /// The positions whose keys, values and state are in the cache.
    pub computed: usize,
    /// For each pool, the page that holds each block of tokens.
    pub pages: Vec<Vec<u32>>,
    /// The slot with the state after `computed` tokens, and the one reserved for the next state.
    state: Option<u32>,
    next_state: Option<u32>,
    /// The last published block. Nothing past `shared_len` is published.
    tip: BlockId,
    /// The last block up to that one whose state was published. A draft may have run past the ends of later ones.
    checkpoint: BlockId,
    shared_len: usize,
    /// Where later prompts are likely to branch off: the end of the restored prefix, the end of the
    /// matched prefix, `REWIND` tokens before the prompt's end, and the prompt's last block.
    branches: [usize; 4],
}

impl BlockTable {
    pub fn state_slots(&self) -> StateSlots {
        StateSlots { from: self.state, to: self.next_state.unwrap_or(0) }
    }

    /// Whether a prompt that branches off at a likely place needs this page.
    fn is_worth_keeping(&self, window: Window, page: usize) -> bool {
        let [resumed, matched, early, late] = self.branches;
        let needs = |(first, last)| (first_kept_page(window, first)..last / PAGE_TOKENS).contains(&page);
        [(resumed, resumed), (matched, matched), (early, late)].into_iter().any(needs)
    }
}

pub struct KvCache {
    windows: Vec<Window>,
    /// One for each window, then that of the state slots.
    pools: Vec<PagePool>,
    has_state: bool,
    /// Whether a prefix is of no use without its state. One that only a draft head reads can start from zeros.
    pub recurrent: bool,
    tree: PrefixTree,
}

impl KvCache {
    pub fn new(windows: &[Window], limits: &Limits) -> Self {
        let pools: Vec<_> =
            limits.pages.iter().chain([&limits.state_slots]).map(|&n| PagePool::new(n)).collect();
        let tree = PrefixTree::new(pools.len());
        let has_state = limits.state_slots > 0;
        Self { windows: windows.to_vec(), pools, has_state, recurrent: has_state, tree }
    }

    fn states(&self) -> usize {
        self.windows.len()
    }

    /// Starts a sequence from its longest cached prefix of at most `reusable` tokens, if there is
    /// room for all of `tokens`.
    pub fn open(
        &mut self,
        tokens: &[u32],
        salts: &[Salt],
        reusable: usize,
        shared_len: usize,
    ) -> Option<BlockTable> {
        let path = self.tree.path(&tokens[..reusable.min(shared_len)], salts);
        let restored = &path[..self.restorable(&path)];
        let (computed, tip) = (restored.len() * PAGE_TOKENS, restored.last().copied().unwrap_or(ROOT));
        self.tree.hold(tip);
        let mut pages = Vec::new();
        for pool in 0..self.windows.len() {
            let mut list = vec![NO_PAGE; first_kept_page(self.windows[pool], computed)];
            list.extend(restored[list.len()..].iter().filter_map(|&block| self.share(block, pool)));
            pages.push(list);
        }
        let state = self.share(tip, self.states());
        let before_end = |count| block_start(tokens.len().min(shared_len).saturating_sub(count));
        let branches = [computed, path.len() * PAGE_TOKENS, before_end(REWIND), before_end(1)];
        let mut table = BlockTable {
            computed,
            pages,
            state,
            next_state: None,
            tip,
            checkpoint: tip,
            shared_len,
            branches,
        };

        let pages = tokens.len().div_ceil(PAGE_TOKENS);
        let has_room = self.windows.iter().zip(&self.pools).all(|(&window, pool)| {
            let needed = match window {
                Window::Full => pages,
                Window::Last(count) => pages.min(first_kept_page(window, computed) + window_pages(count)),
            };
            needed <= restored.len() + pool.available()
        });
        if !has_room {
            self.close(table);
            return None;
        }
        for pool in 0..self.windows.len() {
            if self.windows[pool] == Window::Full {
                self.grow(&mut table, pool, pages);
            }
        }
        Some(table)
    }

    /// The length of the longest prefix of `path` that every pool can restore.
    fn restorable(&self, path: &[BlockId]) -> usize {
        let mut unbroken_since = vec![0; self.windows.len()];
        let mut longest = 0;
        for (count, &block) in (1..).zip(path) {
            let mut whole = !self.recurrent || self.tree.page(block, self.states()).is_some();
            for (pool, since) in unbroken_since.iter_mut().enumerate() {
                if self.tree.page(block, pool).is_none() {
                    *since = count;
                }
                whole &= *since <= first_kept_page(self.windows[pool], count * PAGE_TOKENS);
            }
            if whole {
                longest = count;
            }
        }
        longest
    }

    /// Makes room for a span that ends at `end` at the latest, and returns where it does end.
    pub fn reserve(&mut self, table: &mut BlockTable, end: usize) -> Option<usize> {
        let mut end = self.reach(table, end);
        if end <= table.computed {
            return None;
        }
        if self.recurrent {
            // State can be checkpointed only at the end of a span, so spans end at the branch points.
            end = table.branches.into_iter().filter(|&at| at > table.computed).fold(end, usize::min);
        }
        if self.has_state {
            table.next_state = Some(self.writable_state(table.state)?);
        }
        for pool in 0..self.windows.len() {
            self.grow(table, pool, end.div_ceil(PAGE_TOKENS));
        }
        Some(end)
    }

    /// The furthest position, up to `end`, for which the sequence can get pages.
    pub fn reach(&self, table: &BlockTable, end: usize) -> usize {
        let pages = table.pages.iter().zip(&self.pools).map(|(list, pool)| list.len() + pool.available());
        pages.fold(end, |end, pages| end.min(pages * PAGE_TOKENS))
    }

    /// Where a span from `start` must end if it has a draft: state is checkpointed only where a span ends with a page.
    pub fn draft_limit(&self, table: &BlockTable, start: usize) -> usize {
        let stop = (start + 1).next_multiple_of(CHECKPOINT_TOKENS);
        if self.recurrent && stop <= table.shared_len { stop } else { usize::MAX }
    }

    /// Extends a span from `reserved` towards `end` for a draft. Its state goes to a slot of its own, so
    /// that the state before the draft survives a rejection.
    pub fn reserve_draft(&mut self, table: &mut BlockTable, reserved: usize, end: usize) -> Option<usize> {
        let end = Some(self.reach(table, end)).filter(|&end| end > reserved)?;
        if self.has_state && table.next_state.is_none_or(|slot| Some(slot) == table.state) {
            table.next_state = Some(self.take(self.states())?);
        }
        for pool in 0..self.windows.len() {
            self.grow(table, pool, end.div_ceil(PAGE_TOKENS));
        }
        Some(end)
    }

    /// Discards the state that a span with a draft wrote.
    pub fn drop_next_state(&mut self, table: &mut BlockTable) {
        let states = self.states();
        if let Some(slot) = table.next_state.take() {
            self.pools[states].release(slot, false);
        }
    }

    fn writable_state(&mut self, current: Option<u32>) -> Option<u32> {
        let states = self.states();
        current.filter(|&slot| !self.pools[states].is_published(slot)).or_else(|| self.take(states)).or_else(
            || {
                // With no other slot left, the checkpoint is given up.
                let slot = current.filter(|&slot| self.pools[states].users(slot) == 1)?;
                self.tree.detach(self.pools[states].reset(slot)?, states);
                Some(slot)
            },
        )
    }

    /// Records that the reserved span has run, so that `tokens` are now all computed.
    pub fn advance(&mut self, table: &mut BlockTable, tokens: &[u32], salts: &[Salt]) {
        let start = std::mem::replace(&mut table.computed, tokens.len());
        let blocks = tokens[..tokens.len().min(table.shared_len)].as_chunks().0;
        for (index, &block) in blocks.iter().enumerate().skip(start / PAGE_TOKENS) {
            table.tip = self.tree.descend(table.tip, contents(index, block, salts));
            for (pool, list) in table.pages.iter_mut().enumerate() {
                list[index] = self.publish(table.tip, pool, list[index]);
            }
        }
        if let Some(mut slot) = table.next_state.take() {
            let states = self.states();
            if let Some(previous) = table.state.filter(|&previous| previous != slot) {
                self.pools[states].release(previous, table.branches.contains(&start));
            }
            if self.recurrent && blocks.len() * PAGE_TOKENS == tokens.len() {
                (slot, table.checkpoint) = (self.publish(table.tip, states, slot), table.tip);
            }
            table.state = Some(slot);
        }
        for (pool, &window) in self.windows.iter().enumerate() {
            for index in first_kept_page(window, start)..first_kept_page(window, tokens.len()) {
                let page = std::mem::replace(&mut table.pages[pool][index], NO_PAGE);
                self.pools[pool].release(page, table.is_worth_keeping(window, index));
            }
        }
    }

    pub fn close(&mut self, table: BlockTable) {
        for ((list, pool), &window) in table.pages.iter().zip(&mut self.pools).zip(&self.windows) {
            // Last page first: a page is of no use once one before it is evicted.
            list[first_kept_page(window, table.computed)..]
                .iter()
                .rev()
                .for_each(|&page| pool.release(page, true));
        }
        let states = self.states();
        let next_state = table.next_state.filter(|&slot| Some(slot) != table.state);
        for slot in table.state.into_iter().chain(next_state) {
            self.pools[states].release(slot, false);
        }
        if let Some(checkpoint) = self.tree.page(table.checkpoint, states) {
            self.pools[states].prioritise(checkpoint);
        }
        self.tree.release(table.tip);
    }

    /// Offers `page` as the block's. If the block has one already, that one replaces it.
    fn publish(&mut self, block: BlockId, pool: usize, page: u32) -> u32 {
        if let Some(known) = self.share(block, pool) {
            self.pools[pool].release(page, false);
            return known;
        }
        self.pools[pool].publish(page, block);
        self.tree.attach(block, pool, page);
        page
    }

    fn share(&mut self, block: BlockId, pool: usize) -> Option<u32> {
        self.tree.page(block, pool).inspect(|&page| self.pools[pool].share(page))
    }

    fn take(&mut self, pool: usize) -> Option<u32> {
        let (page, evicted_from) = self.pools[pool].take()?;
        if let Some(block) = evicted_from {
            self.tree.detach(block, pool);
        }
        Some(page)
    }

    fn grow(&mut self, table: &mut BlockTable, pool: usize, pages: usize) {
        while table.pages[pool].len() < pages {
            table.pages[pool].push(self.take(pool).expect("the room was checked"));
        }
    }

    /// Evicts everything, and says how many pages each pool then gave and whether the tree is empty.
    #[cfg(test)]
    pub fn drain(&mut self) -> (Vec<usize>, bool) {
        let pools = 0..self.pools.len();
        let counts = pools.map(|pool| std::iter::from_fn(|| self.take(pool)).count()).collect();
        (counts, self.tree.is_empty())
    }
}
