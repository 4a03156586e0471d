//! A request in progress: it turns rows of logits into events.

use std::time::Instant;

use dacapo_graph::{SampleParams, Sampled};

use super::generator::Generator;
use super::sampling;
use super::scheduler::{Chunk, Sequence};
use crate::api::{Event, Finish, Logprobs, Request, RequestId, Usage};
use crate::error::{Error, Result};
use crate::model::Model;

pub struct RequestState {
    manual: bool,
    logits: Option<usize>,
    prompt_logprobs: Option<usize>,
    logprobs: Option<usize>,
    /// Absent if nothing is to be generated.
    generator: Option<Generator>,
    /// The number of tokens at which generation ends at the latest, and why.
    limit: (usize, Finish),
    /// The first tokens, which a context shift never drops.
    kept_tokens: usize,
    usage: Usage,
    submitted: Instant,
    started: Option<Instant>,
}

impl RequestState {
    /// Takes all of the request but its prompt, which the scheduler keeps.
    pub fn new(request: Request, prompt: &[u32], model: &Model, context: usize) -> Result<Self> {
        let prompt_tokens = prompt.len();
        let Request { manual, logits, prompt_logprobs, logprobs, max_tokens, .. } = request;
        let room = if request.context_shift { usize::MAX } else { context - prompt_tokens };
        let limit =
            if max_tokens <= room { (max_tokens, Finish::MaxTokens) } else { (room, Finish::ContextFull) };
        let generates = max_tokens > 0 && !manual;
        if model.gives_embeddings() && (generates || prompt_logprobs.is_some()) {
            return Err(Error::Invalid(
                "a model opened for embeddings cannot generate or score tokens".into(),
            ));
        }
        let starts_with_bos = generates && model.tokenizer()?.bos().as_ref() == prompt.first();
        let kept_tokens =
            request.keep_tokens.saturating_add(starts_with_bos.into()).max(1).min(prompt_tokens);
        let generator = generates.then(|| Generator::new(request, model)).transpose()?;
        let usage = Usage { prompt_tokens, ..Usage::default() };
        let submitted = Instant::now();
        Ok(Self {
            manual,
            logits,
            prompt_logprobs,
            logprobs,
            generator,
            limit,
            kept_tokens,
            usage,
            submitted,
            started: None,
        })
    }

    pub fn is_manual(&self) -> bool {
        self.manual
    }

    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// The most drafted tokens that could be of use. There are none until the first token is out.
    pub fn max_draft_tokens(&self) -> usize {
        match self.usage.generated_tokens {
            0 => 0,
            generated => self.limit.0 - generated - 1,
        }
    }

    /// The first position whose logits are needed, once the sequence has grown from `old_len` to `len`.
    pub fn first_logits(&self, old_len: usize, len: usize) -> usize {
        let scored = self.prompt_logprobs.filter(|_| old_len < self.usage.prompt_tokens).map(|from| from - 1);
        self.logits.into_iter().chain(scored).fold(len.saturating_sub(1), usize::min).max(old_len)
    }

    /// Drops the older half of what follows the kept tokens. Those leave room for one more, as the prompt did.
    pub fn shift_context(&mut self, tokens: &mut Vec<u32>) {
        let dropped = (tokens.len() - self.kept_tokens).div_ceil(2);
        tokens.drain(self.kept_tokens..self.kept_tokens + dropped);
        self.usage.dropped_tokens += dropped;
    }

    /// Notes that a step from `position` on began at `time`.
    pub fn ran(&mut self, position: usize, time: Instant) {
        if self.started.is_none() {
            self.started = Some(time);
            self.usage.cached_tokens = position;
            self.usage.queue_time = time - self.submitted;
        }
    }

    /// Turns a chunk's rows of logits into events, of which the last is a sampled token or the request's
    /// end. Only the first `usable` logits of a row belong to tokens that the model can read back.
    ///
    /// This also verifies the chunk's draft: drafted tokens are accepted for as long as they equal the
    /// sampled ones, and their number is returned.
    pub fn read_logits<'a>(
        &mut self,
        sequence: &Sequence,
        chunk: &Chunk,
        rows: impl Iterator<Item = &'a [f32]>,
        usable: usize,
    ) -> (Vec<Event>, usize) {
        let (request, mut events) = (sequence.id, Vec::new());
        let (certain, mut accepted) = (sequence.tokens.len() - chunk.drafted, 0);
        self.usage.drafted_tokens += chunk.drafted;
        for (position, row) in (chunk.end - chunk.outputs..).zip(rows) {
            if position >= certain {
                if !matches!(events.last(), Some(&Event::Token { id, .. }) if id == sequence.tokens[position])
                {
                    break;
                }
                accepted += 1;
                self.usage.accepted_tokens += 1;
            }
            let tokens = &sequence.tokens[..certain + accepted];
            let outcome = self.read_row((request, tokens), position, (row, usable), &mut events);
            let Some(end) = self.ending(request, outcome) else { continue };
            events.push(end);
            break;
        }
        (events, accepted)
    }

    /// How a device can sample the token that follows `history`, if nothing else needs its logits.
    pub fn device_params(&self, history: &[u32]) -> Option<SampleParams> {
        let wants_logits = self.logits.or(self.prompt_logprobs).or(self.logprobs).is_some();
        self.generator.as_ref().filter(|_| !wants_logits)?.device_params(history)
    }

    /// Like [`read_logits`](Self::read_logits), for a token that the device has sampled.
    pub fn read_sampled(&mut self, request: RequestId, sampled: Sampled) -> Vec<Event> {
        let mut events = Vec::new();
        let outcome = self.generate(request, &mut events, |_| Ok((sampling::token_of(sampled)?, None)));
        events.extend(self.ending(request, outcome));
        events
    }

    fn ending(&self, request: RequestId, outcome: Result<Option<Finish>>) -> Option<Event> {
        match outcome {
            Ok(reason) => reason.map(|reason| Event::Finished { request, reason, usage: self.usage }),
            Err(error) => Some(Event::Failed { request, error }),
        }
    }

    /// Takes the logits that follow `position`, and says why the request is complete, if it is.
    fn read_row(
        &mut self,
        (request, tokens): (RequestId, &[u32]),
        position: usize,
        (logits, usable): (&[f32], usize),
        events: &mut Vec<Event>,
    ) -> Result<Option<Finish>> {
        let next = position + 1;
        if self.logits.is_some_and(|from| position >= from) {
            sampling::check_numbers(logits)?;
            events.push(Event::Logits { request, position, values: logits.to_vec() });
        }
        if self.prompt_logprobs.is_some_and(|from| (from..self.usage.prompt_tokens).contains(&next)) {
            let id = tokens[next];
            let logprobs = sampling::logprobs(logits, id, self.logprobs.unwrap_or(0))?;
            events.push(Event::PromptToken { request, position: next, id, logprobs });
        }
        if next < tokens.len() || self.manual {
            return Ok(None);
        }
        let alternatives = self.logprobs;
        self.generate(request, events, |generator| {
            let id = generator.sample(&logits[..usable], tokens)?;
            Ok((id, alternatives.map(|top| sampling::logprobs(logits, id, top)).transpose()?))
        })
    }

    fn generate(
        &mut self,
        request: RequestId,
        events: &mut Vec<Event>,
        choose: impl FnOnce(&mut Generator) -> Result<(u32, Option<Logprobs>)>,
    ) -> Result<Option<Finish>> {
        let elapsed = self.started.map(|started| started.elapsed()).unwrap_or_default();
        match self.usage.generated_tokens {
            0 => self.usage.prompt_time = elapsed,
            _ => self.usage.generation_time = elapsed - self.usage.prompt_time,
        }
        let Some(generator) = &mut self.generator else { return Ok(Some(Finish::MaxTokens)) };
        let (id, logprobs) = choose(generator)?;
        self.usage.generated_tokens += 1;
        // After a shift of the context, generated tokens take the prompt's positions.
        self.prompt_logprobs = None;
        let at_limit = (self.usage.generated_tokens == self.limit.0).then(|| self.limit.1.clone());
        let (text, finish) = generator.accept(id, at_limit)?;
        events.push(Event::Token { request, id, text, logprobs });
        Ok(finish)
    }
}
