//! Drafted tokens ride along in a step, in room that nothing else wanted, and leave no trace.
//!
//! Keys and values need no undoing: the cache advances only over the tokens that held, so no page is
//! published or released behind a window too early, and the rest are overwritten. Recurrent state
//! cannot go back. It is written to a spare slot, which is dropped unless the whole draft held, and
//! the next step then computes the tokens that did hold once more.

use super::{Chunk, Running, Scheduler};

/// With more tokens than this to compute again, a sequence catches up before it drafts.
const MAX_REPLAY: usize = 4;

impl Scheduler {
    /// The drafted tokens that each chunk of a step may take, if it `generates`.
    pub fn draft_room(&self, chunks: &[Chunk], generates: impl Fn(&Chunk) -> bool) -> Vec<usize> {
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
    /// [`draft_room`](Self::draft_room), and the chunk then goes to [`settle`](Self::settle).
    pub fn add_draft(&mut self, chunk: &mut Chunk, draft: &[u32]) {
        if draft.is_empty() {
            return;
        }
        let place = self.scheduled(chunk);
        let Running { sequence, lease } = &mut self.running[place];
        let Some(end) = self.cache.reserve_draft(lease, chunk.end, chunk.end + draft.len()) else { return };
        let drafted = end - chunk.end;
        sequence.tokens.extend(&draft[..drafted]);
        *chunk = Chunk { end, outputs: chunk.outputs + drafted, drafted, ..*chunk };
    }

    /// As [`advance`](Self::advance), for a chunk of whose drafted tokens only `accepted` held.
    pub fn settle(&mut self, chunk: &Chunk, accepted: usize) {
        let (place, end) = (self.scheduled(chunk), chunk.end - chunk.drafted + accepted);
        let Running { sequence, lease } = &mut self.running[place];
        if end < chunk.end {
            sequence.tokens.truncate(end);
            if self.cache.drop_next_state(lease) {
                sequence.logits_from = end;
                return;
            }
        }
        self.advance(&Chunk { end, ..*chunk });
    }
}
