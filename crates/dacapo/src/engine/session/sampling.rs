//! Runs a step and samples its tokens: on the device if every request allows that, or else on the host.

use std::time::Instant;

use dacapo_graph::{SampleParams, Step};
use rayon::prelude::*;

use super::Session;
use crate::api::Event;
use crate::engine::request_state::RequestState;
use crate::engine::scheduler::Chunk;
use crate::error::{Error, Result};

/// From this many logits in a step, threads share the sampling. A GPU would wait for one core
/// to read them all.
const PARALLEL_LOGITS: usize = 1 << 19;

impl Session {
    /// Computes the chunks, and returns the events of each.
    pub(super) fn run(&mut self, chunks: &[Chunk], started: Instant) -> Result<Vec<Vec<Event>>> {
        match self.device_params(chunks) {
            Some(params) => self.sample_on_device(chunks, &params, started),
            None => self.sample_on_host(chunks, started),
        }
    }

    /// The parameters for each output, if the device can do all of the step's sampling.
    fn device_params(&self, chunks: &[Chunk]) -> Option<Vec<SampleParams>> {
        let outputs = chunks.iter().map(|chunk| chunk.outputs).sum();
        // The device rounds differently from the host, so batch composition could change a token.
        // With drafts, the step that it starts ahead would be wasted.
        if self.layout.limits.deterministic
            || self.drafter.is_some()
            || !(1..=self.executor.max_sampled_rows()).contains(&outputs)
        {
            return None;
        }
        let params = |chunk: &Chunk| {
            let tokens = &self.scheduler.sequence_of(chunk).tokens;
            let is_last_row = (chunk.outputs, chunk.end) == (1, tokens.len());
            self.requests[&chunk.id].device_params(tokens).filter(|_| is_last_row)
        };
        chunks.iter().filter(|chunk| chunk.outputs > 0).map(params).collect()
    }

    fn sample_on_device(
        &mut self,
        chunks: &[Chunk],
        params: &[SampleParams],
        started: Instant,
    ) -> Result<Vec<Vec<Event>>> {
        let step = Step { spans: &self.scheduler.spans(chunks) };
        let mut samples = self.executor.sample(step, params).map_err(Error::backend)?.into_iter();
        self.device_sampled_tokens += samples.len() as u64;
        let events = |chunk: &Chunk| {
            self.commit(chunk, 0);
            let state = self.requests.get_mut(&chunk.id).expect("every sequence has a state");
            state.ran(chunk.start, started);
            let samples = samples.by_ref().take(chunk.outputs);
            samples.flat_map(|sampled| state.read_sampled(chunk.id, sampled)).collect()
        };
        Ok(chunks.iter().map(events).collect())
    }

    fn sample_on_host(&mut self, chunks: &[Chunk], started: Instant) -> Result<Vec<Vec<Event>>> {
        let (width, usable) = (self.model.graph().output_width(), self.model.info().vocabulary);
        let step = Step { spans: &self.scheduler.spans(chunks) };
        let mut logits = self.executor.run(step).map_err(Error::backend)?;
        let is_large = logits.len() >= PARALLEL_LOGITS;
        let mut work = Vec::with_capacity(chunks.len());
        for chunk in chunks {
            let mut state = self.requests.remove(&chunk.id).expect("every sequence has a state");
            state.ran(chunk.start, started);
            let rows = logits.split_off(..chunk.outputs * width).expect("every output has a row");
            work.push((chunk, state, rows));
        }
        let scheduler = &self.scheduler;
        let read = |(chunk, state, rows): &mut (&Chunk, RequestState, &[f32])| {
            state.read_logits(scheduler.sequence_of(chunk), chunk, rows.chunks_exact(width), usable)
        };
        let outcomes: Vec<_> = match is_large && work.len() > 1 {
            true => work.par_iter_mut().map(read).collect(),
            false => work.iter_mut().map(read).collect(),
        };
        self.requests.extend(work.into_iter().map(|(chunk, state, _)| (chunk.id, state)));
        let commit = |(chunk, (events, accepted)): (&Chunk, _)| {
            self.commit(chunk, accepted);
            events
        };
        Ok(chunks.iter().zip(outcomes).map(commit).collect())
    }
}
