//! A cache on the device, and the requests that share it.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use dacapo_graph::{Draw, Executor, Limits, Step};
use rayon::prelude::*;

use super::request_state::RequestState;
use super::scheduler::{Chunk, Scheduler, Sequence};
use super::speculation::{DraftRequest, Drafter};
use super::warm_up::build_plans;
use crate::api::{Event, Request, RequestId, Task, Usage};
use crate::error::{Error, Result};
use crate::memory::Layout;
use crate::model::Model;

/// From this many logits in a step, threads share the sampling. A GPU would wait for one core
/// to read them all.
const PARALLEL_LOGITS: usize = 1 << 19;
/// The longest step whose plan a server builds ahead for a split model.
const SPLIT_STEP_TOKENS: usize = 64;

/// Runs requests, batching them continuously over one cache. [`Model::session`] makes one.
///
/// Nothing happens in the background: the owner calls [`step`](Self::step), or reads
/// [`events`](Self::events), and may submit and cancel requests between any two steps.
///
/// ```
/// use dacapo::{Event, Request, SessionOptions};
///
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/fixtures")).unwrap();
/// # let model = dacapo::Model::open("llama.gguf", &dacapo::ModelOptions::new())?;
/// let mut session = model.session(&SessionOptions::new().sequences(2))?;
/// let kept = session.submit(Request::new(model.tokenizer()?.encode("a fugue")).max_tokens(8))?;
/// let dropped = session.submit(Request::new(model.tokenizer()?.encode("a canon")))?;
/// let mut events = session.step();
/// session.cancel(dropped);
/// while !session.is_idle() {
///     events.extend(session.step());
/// }
/// assert!(matches!(events.last(), Some(Event::Finished { request, .. }) if *request == kept));
/// # Ok::<(), dacapo::Error>(())
/// ```
pub struct Session {
    model: Model,
    layout: Layout,
    executor: Box<dyn Executor>,
    scheduler: Scheduler,
    drafter: Option<Drafter>,
    requests: HashMap<RequestId, RequestState>,
    submitted: u64,
    /// What [`events`](Self::events) has computed but not yet handed out.
    unread: VecDeque<Event>,
}

/// A session's load, and its totals so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Requests that hold a part of the cache.
    pub running: usize,
    /// Requests that wait for one.
    pub waiting: usize,
    /// How often a request gave up its part of the cache, to resume later.
    pub preemptions: u64,
    /// Steps run.
    pub steps: u64,
    /// Plans compiled. Each size of step needs one, once.
    pub plans_built: u64,
    /// Replays of a device graph, which only GPUs have.
    pub graph_launches: u64,
}

impl Session {
    pub(crate) fn new(
        model: Model,
        layout: Layout,
        mut executor: Box<dyn Executor>,
        drafter: Option<Drafter>,
    ) -> Result<Self> {
        let mut scheduler = Scheduler::new(&model.graph().pools, layout.limits.clone());
        if layout.serving {
            // A step that streams weights takes long whatever its size, so cutting it gains nothing.
            let streams =
                layout.offload.is_some_and(|offload| offload.streams) && !layout.limits.deterministic;
            scheduler.limit_step_time(streams);
            executor.claim_memory();
            if model.device().device.is_gpu() {
                // Beside a generating request, the clock leaves a split model short steps only.
                let max_tokens =
                    layout.offload.map_or(usize::MAX, |_| SPLIT_STEP_TOKENS.max(2 * layout.sequences));
                let limits = Limits { tokens: layout.limits.tokens.min(max_tokens), ..layout.limits.clone() };
                build_plans(&mut *executor, &limits).map_err(Error::backend)?;
            }
        }
        let (requests, unread) = (HashMap::new(), VecDeque::new());
        Ok(Self { model, layout, executor, scheduler, drafter, requests, submitted: 0, unread })
    }

    /// The sizes that the session was given.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Queues a request. One that is accepted waits for room if it must, and never fails for lack of it.
    pub fn submit(&mut self, mut request: Request) -> Result<RequestId> {
        request.validate()?;
        let tokens = std::mem::take(&mut request.prompt);
        self.check_tokens(0, &tokens, request.max_tokens > 0 && !request.manual)?;
        let shared_len = match (request.cache_prompt && self.layout.prefix_cache, request.manual) {
            (false, _) => 0,
            (true, true) => tokens.len(),
            (true, false) => usize::MAX,
        };
        let state = RequestState::new(request, tokens.len(), &self.model, self.layout.context)?;
        let id = RequestId(self.submitted);
        self.submitted += 1;
        self.scheduler.add(Sequence {
            id,
            logits_from: state.first_logits(0, tokens.len()),
            tokens,
            shared_len,
        });
        self.requests.insert(id, state);
        Ok(id)
    }

    /// Appends tokens to a [manual](Request::manual) request. The next steps compute them, and the
    /// logits that follow the last.
    pub fn feed(&mut self, request: RequestId, tokens: &[u32]) -> Result<()> {
        let not_manual = || Error::Invalid("only a manual request that is still open can be fed".into());
        let old_len = self.scheduler.sequence(request).ok_or_else(not_manual)?.tokens.len();
        self.check_tokens(old_len, tokens, false)?;
        let state = self.requests.get(&request).filter(|state| state.is_manual()).ok_or_else(not_manual)?;
        let sequence = self.scheduler.sequence(request).ok_or_else(not_manual)?;
        sequence.tokens.extend(tokens);
        if sequence.logits_from == old_len {
            sequence.logits_from = state.first_logits(old_len, sequence.tokens.len());
        }
        Ok(())
    }

    fn check_tokens(&self, position: usize, tokens: &[u32], generates: bool) -> Result<()> {
        let (context, vocabulary) = (self.layout.context, self.model.info().vocabulary);
        if position + tokens.len() + usize::from(generates) > context {
            return Err(Error::PromptTooLong { tokens: position + tokens.len(), context });
        }
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(token) => Err(Error::Invalid(format!(
                "token {token} is outside the model's vocabulary of {vocabulary}; use this model's tokenizer"
            ))),
            None => Ok(()),
        }
    }

    /// Ends a request at once, with no further event. Returns its usage, unless it had ended already.
    pub fn cancel(&mut self, request: RequestId) -> Option<Usage> {
        self.unread.retain(|event| event.request() != request);
        self.end(request).map(|state| state.usage())
    }

    fn end(&mut self, request: RequestId) -> Option<RequestState> {
        self.scheduler.remove(request);
        if let Some(drafter) = &mut self.drafter {
            drafter.forget(request);
        }
        self.requests.remove(&request)
    }

    /// Whether [`step`](Self::step) has nothing to do.
    pub fn is_idle(&self) -> bool {
        self.unread.is_empty() && !self.scheduler.has_work()
    }

    /// Runs one micro-batch and returns its events, of which there may be none. If the device fails,
    /// every request of the step is reported as failed.
    pub fn step(&mut self) -> Vec<Event> {
        let mut events: Vec<_> = self.unread.drain(..).collect();
        let started = Instant::now();
        let mut chunks = self.scheduler.schedule();
        if chunks.is_empty() {
            return events;
        }
        self.add_drafts(&mut chunks);
        let outcomes = self.run(&chunks, started).unwrap_or_else(|error| {
            let fail = |chunk: &Chunk| vec![Event::Failed { request: chunk.id, error: error.clone() }];
            chunks.iter().map(fail).collect()
        });
        for outcome in outcomes {
            match outcome.last() {
                Some(&Event::Token { request, id, .. }) => self.append(request, id),
                Some(&(Event::Finished { request, .. } | Event::Failed { request, .. })) => {
                    self.end(request);
                }
                _ => {}
            }
            events.extend(outcome);
        }
        self.scheduler.record_step_time(&chunks, started.elapsed());
        events
    }

    fn add_drafts(&mut self, chunks: &mut [Chunk]) {
        let Some(drafter) = &mut self.drafter else { return };
        let useful = |chunk: &Chunk| self.requests[&chunk.id].max_draft_tokens();
        let rooms = self.scheduler.max_draft_tokens(chunks, |chunk| useful(chunk) > 0);
        let (mut drafting, mut draft_requests) = (Vec::new(), Vec::new());
        for (chunk, room) in chunks.iter_mut().zip(rooms).filter(|(_, room)| *room > 0) {
            let tokens = &self.scheduler.sequence_of(chunk).tokens;
            draft_requests.push(DraftRequest { id: chunk.id, tokens, max_tokens: room.min(useful(chunk)) });
            drafting.push(chunk);
        }
        for (chunk, draft) in drafting.into_iter().zip(drafter.draft(&mut draft_requests)) {
            self.scheduler.add_draft(chunk, &draft);
        }
    }

    /// Appends a sampled token, and shifts the context if it overflows. Without context shift, a request ends first.
    fn append(&mut self, id: RequestId, token: u32) {
        let sequence = self.scheduler.sequence(id).expect("it has just run");
        sequence.tokens.push(token);
        let (len, shared_len) = (sequence.tokens.len(), sequence.shared_len);
        if len > self.layout.context {
            let tokens = [&sequence.tokens[..1], &sequence.tokens[len / 2 + 1..]].concat();
            self.scheduler.remove(id);
            self.scheduler.add(Sequence { id, logits_from: tokens.len() - 1, tokens, shared_len });
        }
    }

    /// Computes the chunks, and returns the events of each.
    fn run(&mut self, chunks: &[Chunk], started: Instant) -> Result<Vec<Vec<Event>>> {
        match self.draws(chunks) {
            Some(draws) => self.run_to_tokens(chunks, &draws, started),
            None => self.run_to_logits(chunks, started),
        }
    }

    /// A draw for each output, if the device can do all of the step's sampling. It rounds differently
    /// from the host, so that batch composition would matter, and it would run ahead of a drafter in vain.
    fn draws(&mut self, chunks: &[Chunk]) -> Option<Vec<Draw>> {
        let outputs = chunks.iter().map(|chunk| chunk.outputs).sum();
        if self.layout.limits.deterministic
            || self.drafter.is_some()
            || !(1..=self.executor.most_draws()).contains(&outputs)
        {
            return None;
        }
        let draw = |chunk: &Chunk| {
            let tokens = &self.scheduler.sequence_of(chunk).tokens;
            self.requests
                .get_mut(&chunk.id)
                .filter(|_| (chunk.outputs, chunk.end) == (1, tokens.len()))?
                .draw(tokens)
        };
        chunks.iter().filter(|chunk| chunk.outputs > 0).map(draw).collect()
    }

    fn run_to_tokens(
        &mut self,
        chunks: &[Chunk],
        draws: &[Draw],
        started: Instant,
    ) -> Result<Vec<Vec<Event>>> {
        let step = Step { spans: &self.scheduler.spans(chunks) };
        let mut drawn = self.executor.draw(step, draws).map_err(Error::backend)?.into_iter();
        let commit = |chunk: &Chunk| {
            let state = self.requests.get_mut(&chunk.id).expect("every sequence has a state");
            state.ran(chunk.start, started);
            self.scheduler.commit(chunk, 0);
            drawn.by_ref().take(chunk.outputs).flat_map(|drawn| state.read_drawn(chunk.id, drawn)).collect()
        };
        Ok(chunks.iter().map(commit).collect())
    }

    fn run_to_logits(&mut self, chunks: &[Chunk], started: Instant) -> Result<Vec<Vec<Event>>> {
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
            state.read(scheduler.sequence_of(chunk), chunk, rows.chunks_exact(width), usable)
        };
        let outcomes: Vec<_> = match is_large && work.len() > 1 {
            true => work.par_iter_mut().map(read).collect(),
            false => work.iter_mut().map(read).collect(),
        };
        self.requests.extend(work.into_iter().map(|(chunk, state, _)| (chunk.id, state)));
        let commit = |(chunk, (events, accepted)): (&Chunk, _)| {
            self.scheduler.commit(chunk, accepted);
            if let Some(drafter) = self.drafter.as_mut().filter(|_| chunk.drafted > 0) {
                drafter.record_acceptance(chunk.id, chunk.drafted, accepted);
            }
            events
        };
        Ok(chunks.iter().zip(outcomes).map(commit).collect())
    }

    /// The events of all steps from now until the session is idle. Steps run as they are needed.
    pub fn events(&mut self) -> impl Iterator<Item = Event> {
        std::iter::from_fn(|| {
            while self.unread.is_empty() && !self.is_idle() {
                self.unread = self.step().into();
            }
            self.unread.pop_front()
        })
    }

    /// The session's load, and its totals so far.
    pub fn stats(&self) -> Stats {
        let counters = self.executor.counters();
        Stats {
            running: self.scheduler.running(),
            waiting: self.scheduler.waiting(),
            preemptions: self.scheduler.preemptions(),
            steps: counters.steps,
            plans_built: counters.plans_built,
            graph_launches: counters.graph_launches,
        }
    }

    /// Lists the plan of the next step, timed over `repeats` runs of it; with none, nothing runs.
    /// Repeating a step spoils recurrent state, so this ends the session.
    pub fn profile(mut self, repeats: usize) -> Result<Vec<Task>> {
        let chunks = self.scheduler.schedule();
        if chunks.is_empty() {
            return Err(Error::Invalid("there is no step to profile; submit a request first".into()));
        }
        let tasks = self.executor.profile(Step { spans: &self.scheduler.spans(&chunks) }, repeats);
        Ok(tasks.map_err(Error::backend)?.into_iter().map(Task::new).collect())
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session").field("layout", &self.layout).field("stats", &self.stats()).finish()
    }
}
