//! A step's part in speculative decoding: drafts are added before it runs, and committed once verified.

use super::Session;
use crate::engine::scheduler::Chunk;
use crate::engine::speculation::DraftRequest;

impl Session {
    /// Extends the chunks that decode with drafts, as far as the step has room.
    pub(super) fn add_drafts(&mut self, chunks: &mut [Chunk]) {
        let Some(drafter) = &mut self.drafter else { return };
        let useful = |chunk: &Chunk| self.requests[&chunk.id].max_draft_tokens();
        let rooms = self.scheduler.max_draft_tokens(chunks, |chunk| useful(chunk) > 0);
        let (mut drafting, mut requests) = (Vec::new(), Vec::new());
        for (chunk, room) in chunks.iter_mut().zip(rooms).filter(|(_, room)| *room > 0) {
            let tokens = &self.scheduler.sequence_of(chunk).tokens;
            requests.push(DraftRequest { id: chunk.id, tokens, max_tokens: room.min(useful(chunk)) });
            drafting.push(chunk);
        }
        for (chunk, draft) in drafting.into_iter().zip(drafter.draft(&mut requests)) {
            self.scheduler.add_draft(chunk, &draft);
        }
    }

    /// Records that a chunk has run, and that `accepted` tokens of its draft were accepted.
    pub(super) fn commit(&mut self, chunk: &Chunk, accepted: usize) {
        self.scheduler.commit(chunk, accepted);
        if let Some(drafter) = self.drafter.as_mut().filter(|_| chunk.drafted > 0) {
            drafter.record_acceptance(chunk.id, chunk.drafted, accepted);
        }
    }
}
