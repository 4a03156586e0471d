//! Attention as selection sees it.

use crate::select::config::{AttentionConfig, AttentionKernel, AttentionShape, KernelConfig};
use crate::select::selected::Selected;

/// Attention over a paged KV cache.
#[derive(Clone, Copy, Debug)]
pub struct AttentionDesc {
    pub shape: AttentionShape,
    /// The bucket's capacity, in query tokens and in sequences.
    pub tokens: usize,
    pub spans: usize,
    /// The most positions in a sequence.
    pub context: usize,
    /// Every span has one token.
    pub decode: bool,
    /// A token's result must not depend on the rest of its step.
    pub deterministic: bool,
}

impl AttentionDesc {
    /// The most tiles of `tile` rows that a step can have, if a token has `rows_per_token`. Each span may end in
    /// a tile that it does not fill.
    pub(super) fn max_tiles(&self, rows_per_token: usize, tile: usize) -> usize {
        (self.tokens * rows_per_token).div_ceil(tile) + self.spans - 1
    }

    /// A query is a pair of a token and a head of the GQA group.
    pub(super) fn max_query_tiles(&self, tile: usize) -> usize {
        self.max_tiles(self.shape.group, tile)
    }

    pub(super) fn on(&self, kernel: AttentionKernel, columns: usize, threads: usize) -> Selected {
        Selected::new(
            KernelConfig::Attention(AttentionConfig { shape: self.shape, columns, kernel }),
            threads,
        )
    }
}
