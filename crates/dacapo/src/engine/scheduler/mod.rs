//! Decides which tokens of which sequences make up each step. It holds no tensors.
//!
//! Sequences are served in the order of their arrival. When the cache is full, the youngest give
//! up their pages and wait; they resume from whatever the prefix cache has kept of them. The oldest
//! sequence can thus always go on, and none fails for another's sake.

mod drafts;
mod pace;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use dacapo_graph::{Limits, Span, Window};

use pace::Pace;

use super::kv::{Cache, Lease};
use crate::api::RequestId;

/// While some sequences decode, a step is cut to this share of the micro-batch, so that a long
/// prompt does not stall their streams, but not to fewer tokens than keep a device busy.
const MIXED_STEP_DIVISOR: usize = 4;
const MIXED_STEP_MIN_TOKENS: usize = 128;

/// The most tokens in a step in which `decoding` sequences, at least one, decode.
pub fn mixed_step_tokens(limits: &Limits, decoding: usize) -> usize {
    (limits.tokens / MIXED_STEP_DIVISOR).max(MIXED_STEP_MIN_TOKENS).max(2 * decoding).min(limits.tokens)
}

pub struct Sequence {
    pub id: RequestId,
    pub tokens: Vec<u32>,
    /// Logits are still owed for this position and all later ones.
    pub logits_from: usize,
    /// Only this many tokens are looked up in the prefix cache, or added to it.
    pub shared_len: usize,
}

struct Running {
    sequence: Sequence,
    lease: Lease,
}

impl Running {
    fn pending(&self) -> usize {
        self.sequence.tokens.len() - self.lease.computed
    }
}

/// One sequence's part of a step.
#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    pub id: RequestId,
    pub start: usize,
    pub end: usize,
    /// Logits are computed for this many positions before `end`.
    pub outputs: usize,
    /// This many tokens before `end` are only guesses.
    pub drafted: usize,
}

/// What is left of a step.
#[derive(Clone, Copy)]
struct Budget {
    tokens: usize,
    outputs: usize,
}

impl Budget {
    fn without(self, tokens: usize, outputs: usize) -> Self {
        Self { tokens: self.tokens.saturating_sub(tokens), outputs: self.outputs.saturating_sub(outputs) }
    }

    /// How far a sequence could get.
    fn reach(self, Running { sequence, lease }: &Running) -> usize {
        let first_output = sequence.logits_from.max(lease.computed);
        sequence.tokens.len().min(lease.computed + self.tokens).min(first_output + self.outputs)
    }
}

pub struct Scheduler {
    limits: Limits,
    cache: Cache,
    /// Both are ordered by id, which is the order of arrival.
    running: Vec<Running>,
    waiting: VecDeque<Sequence>,
    /// The first waiting sequence did not fit, and nothing has happened since that could change it.
    full: bool,
    preemptions: u64,
    /// Present if steps are cut by the clock.
    pace: Option<Pace>,
    /// The sequences that had one token to compute when the last step was scheduled.
    decoding: usize,
}

impl Scheduler {
    /// `limits` must leave room for any one sequence alone, as [`pool_pages`](crate::memory::pages::pool_pages) does.
    pub fn new(windows: &[Window], limits: Limits) -> Self {
        let cache = Cache::new(windows, &limits);
        let (running, waiting) = (Vec::new(), VecDeque::new());
        Self { limits, cache, running, waiting, full: false, preemptions: 0, pace: None, decoding: 0 }
    }

    /// From now on, steps are sized by the times that [`took`](Self::took) hears.
    pub fn keep_pace(&mut self, only_beside_streams: bool) {
        self.pace = Some(if only_beside_streams { Pace::only_beside_streams() } else { Pace::new() });
    }

    /// Notes how long the last step took.
    pub fn took(&mut self, chunks: &[Chunk], time: Duration) {
        if let Some(pace) = &mut self.pace {
            pace.observe(chunks.iter().map(|chunk| chunk.end - chunk.start).sum(), self.decoding, time);
        }
    }

    pub fn add(&mut self, sequence: Sequence) {
        self.waiting.insert(self.waiting.partition_point(|other| other.id < sequence.id), sequence);
    }

    pub fn remove(&mut self, id: RequestId) {
        match self.place(id) {
            Some(place) => self.cache.close(self.running.remove(place).lease),
            None => self.waiting.retain(|sequence| sequence.id != id),
        }
        self.full = false;
    }

    /// A sequence, to append tokens to.
    pub fn sequence(&mut self, id: RequestId) -> Option<&mut Sequence> {
        match self.place(id) {
            Some(place) => Some(&mut self.running[place].sequence),
            None => self.waiting.iter_mut().find(|sequence| sequence.id == id),
        }
    }

    fn place(&self, id: RequestId) -> Option<usize> {
        self.running.binary_search_by_key(&id, |running| running.sequence.id).ok()
    }

    fn scheduled(&self, chunk: &Chunk) -> usize {
        self.place(chunk.id).expect("a scheduled sequence is running")
    }

    pub fn has_work(&self) -> bool {
        self.running.iter().any(|running| running.pending() > 0) || self.next_waiting().is_some()
    }

    /// A sequence that owes no logits has nothing to compute until it gets more tokens.
    fn next_waiting(&self) -> Option<usize> {
        self.waiting.iter().position(|sequence| sequence.logits_from < sequence.tokens.len())
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn preemptions(&self) -> u64 {
        self.preemptions
    }

    /// Reserves the next step, which is empty only if there is no work. Each chunk must then be
    /// passed to [`advance`](Self::advance), or its sequence removed.
    pub fn schedule(&mut self) -> Vec<Chunk> {
        let mut chunks = Vec::with_capacity(self.running.len());
        loop {
            let budget = self.continue_running(&mut chunks);
            self.admit_waiting(budget, &mut chunks);
            if !chunks.is_empty() || !self.has_work() {
                return chunks;
            }
            // Whatever is in the way gives way, down to the oldest sequence, which fits alone.
            assert!(self.preempt_after(0), "the cache cannot hold one sequence");
        }
    }

    fn step_tokens(&self) -> usize {
        let most = match self.decoding {
            0 => self.limits.tokens,
            decoding => mixed_step_tokens(&self.limits, decoding),
        };
        self.pace.as_ref().map_or(most, |pace| pace.tokens(self.decoding).min(most))
    }

    fn continue_running(&mut self, chunks: &mut Vec<Chunk>) -> Budget {
        let count_decoding = |all: &[Running]| all.iter().filter(|running| running.pending() == 1).count();
        self.decoding = count_decoding(&self.running);
        let mut budget = Budget { tokens: self.step_tokens(), outputs: self.limits.outputs };
        let mut place = 0;
        while let Some(running) = self.running.get(place) {
            // A prompt leaves room for the sequences behind it that decode.
            let behind = if running.pending() > 1 { count_decoding(&self.running[place..]) } else { 0 };
            let (id, end) = (running.sequence.id, budget.without(behind, behind).reach(running));
            while end > self.running[place].lease.computed {
                if let Some(chunk) = self.reserve(place, end) {
                    budget = budget.without(chunk.end - chunk.start, chunk.outputs);
                    chunks.push(chunk);
                    break;
                }
                self.full = true;
                if !self.preempt_after(place) {
                    break;
                }
                place = self.place(id).expect("no sequence pre-empts itself");
            }
            place += 1;
        }
        budget
    }

    fn admit_waiting(&mut self, mut budget: Budget, chunks: &mut Vec<Chunk>) {
        while budget.tokens > 0 && budget.outputs > 0 && (!self.full || chunks.is_empty()) {
            let Some(next) = self.next_waiting() else { return };
            let admitted = self.admit(next, budget);
            self.full = admitted.is_none();
            let Some(chunk) = admitted else { return };
            budget = budget.without(chunk.end - chunk.start, chunk.outputs);
            chunks.push(chunk);
        }
    }

    fn admit(&mut self, next: usize, budget: Budget) -> Option<Chunk> {
        if self.running.len() == self.limits.sequences {
            return None;
        }
        let Sequence { id, ref tokens, logits_from, shared_len } = self.waiting[next];
        let lease = self.cache.open(tokens, logits_from, shared_len)?;
        let place = self.running.partition_point(|other| other.sequence.id < id);
        self.running.insert(place, Running { sequence: self.waiting.remove(next)?, lease });
        let chunk = self.reserve(place, budget.reach(&self.running[place]));
        if chunk.is_none() {
            self.suspend(place);
        }
        chunk
    }

    fn reserve(&mut self, place: usize, end: usize) -> Option<Chunk> {
        let Running { sequence, lease } = &mut self.running[place];
        let (start, end) = (lease.computed, self.cache.reserve(lease, end)?);
        Some(Chunk {
            id: sequence.id,
            start,
            end,
            outputs: end.saturating_sub(sequence.logits_from.max(start)),
            drafted: 0,
        })
    }

    /// Frees the pages of a sequence with nothing to compute, or else of the youngest after `place`.
    fn preempt_after(&mut self, place: usize) -> bool {
        let idle = self.running.iter().rposition(|running| running.pending() == 0);
        let youngest = self.running.len().checked_sub(1).filter(|&last| last > place);
        let Some(victim) = idle.or(youngest) else { return false };
        self.suspend(victim);
        self.preemptions += 1;
        true
    }

    fn suspend(&mut self, place: usize) {
        let Running { sequence, lease } = self.running.remove(place);
        self.cache.close(lease);
        self.add(sequence);
    }

    pub fn spans(&self, chunks: &[Chunk]) -> Vec<Span<'_>> {
        let span = |chunk: &Chunk| {
            let Running { sequence, lease } = &self.running[self.scheduled(chunk)];
            Span {
                tokens: &sequence.tokens[chunk.start..chunk.end],
                position: chunk.start,
                outputs: chunk.outputs,
                pages: &lease.tables,
                state: lease.state_slots(),
            }
        };
        chunks.iter().map(span).collect()
    }

    pub fn sequence_of(&self, chunk: &Chunk) -> &Sequence {
        &self.running[self.scheduled(chunk)].sequence
    }

    /// Records that a chunk has run, and returns its sequence.
    pub fn advance(&mut self, chunk: &Chunk) -> &mut Sequence {
        let place = self.scheduled(chunk);
        let Running { sequence, lease } = &mut self.running[place];
        self.cache.advance(lease, &sequence.tokens[..chunk.end]);
        sequence.logits_from = sequence.logits_from.max(chunk.end);
        // A prompt's pages may be what the waiting sequence lacks, or be released behind a window.
        self.full &= chunk.end - chunk.start == 1;
        sequence
    }
}
