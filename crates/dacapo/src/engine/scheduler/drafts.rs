//! Scheduling of speculative decoding: drafts use a step's spare room, and rejected tokens are rolled back.
//!
//! The KV cache needs no rollback: it advances only over accepted tokens, so no page is published or
//! released behind a window too early, and rejected entries are overwritten. Recurrent state cannot be
//! rolled back. It is written to a spare slot, which is dropped unless the whole draft is accepted, and
//! the next step then computes the accepted tokens again.

use super::{Chunk, Running, Scheduler};

/// With more tokens than this to compute again, a sequence catches up before it drafts.
const MAX_REPLAY: usize = 4;

impl Scheduler {
    /// The drafted tokens that each chunk of a step may take, if it `generates`.
    pub fn max_draft_tokens(&self, chunks: &[Chunk], generates: impl Fn(&Chunk) -> bool) -> Vec<usize> {
        let tokens: usize = chunks.iter().map(|chunk| chunk.end - chunk.start).sum();
        let outputs: usize = chunks.iter().map(|chunk| chunk.outputs).sum();
        let spare = self.step_tokens().saturating_sub(tokens).min(self.limits.outputs - outputs);
        let drafts = |chunk: &Chunk| {
            let is_last = chunk.end == self.sequence_of(chunk).tokens.len() && chunk.outputs == 1;
            is_last && chunk.end - chunk.start <= MAX_REPLAY && generates(chunk)
        };
        let share = spare / chunks.iter().filter(|chunk| drafts(chunk)).count().max(1);
        let room = |chunk: &Chunk| {
            let end = self.cache.draft_limit(chunk.start).min(self.limits.context);
            if drafts(chunk) { share.min(end.saturating_sub(chunk.end)) } else { 0 }
        };
        chunks.iter().map(room).collect()
    }

    /// Appends as much of `draft` to a scheduled chunk as the cache has room for. It must be within
    /// [`max_draft_tokens`](Self::max_draft_tokens), and the chunk then goes to [`commit`](Self::commit).
    pub fn add_draft(&mut self, chunk: &mut Chunk, draft: &[u32]) {
        if draft.is_empty() {
            return;
        }
        let place = self.scheduled(chunk);
        let Running { sequence, table } = &mut self.running[place];
        let Some(end) = self.cache.reserve_draft(table, chunk.end, chunk.end + draft.len()) else { return };
        let drafted = end - chunk.end;
        sequence.tokens.extend(&draft[..drafted]);
        *chunk = Chunk { end, outputs: chunk.outputs + drafted, drafted, ..*chunk };
    }

    /// As [`advance`](Self::advance), after the first `accepted` tokens of the chunk's draft were accepted.
    pub fn commit(&mut self, chunk: &Chunk, accepted: usize) {
        let (place, end) = (self.scheduled(chunk), chunk.end - chunk.drafted + accepted);
        let Running { sequence, table } = &mut self.running[place];
        if end < chunk.end {
            sequence.tokens.truncate(end);
            if self.cache.drop_next_state(table) {
                sequence.logits_from = end;
                return;
            }
        }
        self.advance(&Chunk { end, ..*chunk });
    }
}
