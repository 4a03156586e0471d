//! A request in progress: it turns rows of logits into events.

use std::time::Instant;

use dacapo_graph::{Draw, Drawn};
use dacapo_text::StreamDecoder;

use super::sampling::{self, Sampler};
use super::scheduler::{Chunk, Sequence};
use super::stop::StopFilter;
use crate::api::{Constraint, Event, Finish, Logprobs, Request, RequestId, Usage};
use crate::error::{Error, Result};
use crate::model::{Model, Tokenizer};

pub struct RequestState {
    manual: bool,
    logits: Option<usize>,
    prompt_logprobs: Option<usize>,
    logprobs: Option<usize>,
    /// Absent if nothing is to be generated.
    generator: Option<Generator>,
    /// The number of tokens at which generation ends at the latest, and why.
    limit: (usize, Finish),
    usage: Usage,
    submitted: Instant,
    started: Option<Instant>,
}

impl RequestState {
    /// Takes all of the request but its prompt, which the scheduler keeps.
    pub fn new(request: Request, prompt_tokens: usize, model: &Model, context: usize) -> Result<Self> {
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

    /// Notes that a step from `position` on began at `time`.
    pub fn ran(&mut self, position: usize, time: Instant) {
        if self.started.is_none() {
            self.started = Some(time);
            self.usage.cached_tokens = position;
            self.usage.queue_time = time - self.submitted;
        }
    }

    /// Takes a chunk's rows of logits, `usable` of each being tokens that the model can read back. A
    /// sampled token, or else the request's end, is the last of the events. Drafted tokens count for as
    /// long as they are the ones sampled; how many do is returned too.
    pub fn read<'a>(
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

    /// How a device can choose the token that follows `history`, if nothing else needs its logits.
    pub fn draw(&mut self, history: &[u32]) -> Option<Draw> {
        let wants_logits = self.logits.or(self.prompt_logprobs).or(self.logprobs).is_some();
        self.generator
            .as_mut()
            .filter(|generator| !wants_logits && generator.constraint.is_none())?
            .sampler
            .draw(history)
    }

    /// Takes what the device made of [`draw`](Self::draw), and returns events as [`read`](Self::read) does.
    pub fn read_drawn(&mut self, request: RequestId, drawn: Drawn) -> Vec<Event> {
        let mut events = Vec::new();
        let outcome =
            self.generate(request, &mut events, |generator| Ok((generator.sampler.accept(drawn)?, None)));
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
        let (text, finish) = generator.write(id, at_limit);
        events.push(Event::Token { request, id, text, logprobs });
        Ok(finish)
    }
}

/// Chooses tokens and spells them.
struct Generator {
    tokenizer: Tokenizer,
    sampler: Sampler,
    constraint: Option<Box<dyn Constraint>>,
    allowed: Vec<u32>,
    control_text: bool,
    decoder: StreamDecoder,
    stops: StopFilter,
}

impl Generator {
    fn new(request: Request, model: &Model) -> Result<Self> {
        let tokenizer = model.tokenizer()?.clone();
        let ends = if request.ignore_end { tokenizer.0.end_of_generation() } else { &[] };
        let banned = [ends, tokenizer.0.suppressed()].concat();
        Ok(Self {
            tokenizer,
            sampler: Sampler::new(request.sampling.map_or_else(|| model.sampling(), Ok)?, banned),
            constraint: request.constraint,
            allowed: Vec::new(),
            control_text: request.control_text,
            decoder: StreamDecoder::new(),
            stops: StopFilter::new(request.stops),
        })
    }

    fn sample(&mut self, logits: &[f32], history: &[u32]) -> Result<u32> {
        let Some(constraint) = &mut self.constraint else { return self.sampler.sample(logits, history, &[]) };
        self.allowed.clear();
        self.allowed.resize(logits.len().div_ceil(u32::BITS as usize), u32::MAX);
        constraint.mask(&mut self.allowed).map_err(Error::Constraint)?;
        let token = self.sampler.sample(logits, history, &self.allowed)?;
        constraint.accept(token).map_err(Error::Constraint)?;
        Ok(token)
    }

    /// The text to show for a token, and why it is the last, if it is.
    fn write(&mut self, token: u32, at_limit: Option<Finish>) -> (String, Option<Finish>) {
        let vocabulary = &self.tokenizer.0;
        let ends = vocabulary.is_end_of_generation(token);
        let hidden = ends || (vocabulary.is_control(token) && !self.control_text);
        let finish = if ends { Some(Finish::EndOfText) } else { at_limit };
        let mut characters = self.decoder.push(if hidden { &[] } else { vocabulary.piece(token) });
        if finish.is_some() {
            characters += &self.decoder.finish();
        }
        match self.stops.push(&characters) {
            (text, Some(stop)) => (text, Some(Finish::Stop(stop))),
            (text, None) if finish.is_some() => (text + &self.stops.finish(), finish),
            (text, None) => (text, None),
        }
    }
}
