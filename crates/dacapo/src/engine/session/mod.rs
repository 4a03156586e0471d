//! A KV cache on the device, the requests that share it, and the step loop.

mod adapters;
mod embedding;
mod on_device;
mod on_host;
mod scheduling;
mod slot_file;
mod slots;
mod slow_masks;
mod speculation;
#[cfg(test)]
mod tests;
mod warm_up;

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use dacapo_graph::{Executor, Step};

use self::slow_masks::SlowMasks;
use self::speculation::DraftTotals;
pub(super) use self::warm_up::build_plans;
use super::images::Images;
use super::request_state::RequestState;
use super::scheduler::{Chunk, Scheduler};
use super::speculation::Speculator;
use crate::api::{Event, Request, RequestId, Task, Usage};
use crate::error::{Error, Result};
use crate::memory::Layout;
use crate::model::Model;

/// Runs requests, batching them continuously over one cache. [`Model::session`] makes one.
///
/// The owner calls [`step`](Self::step), or reads [`events`](Self::events), and may submit and cancel
/// requests between any two steps. Meanwhile a GPU computes the next step, and a slow constraint its next mask.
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
    speculator: Option<Speculator>,
    lora_scales: Vec<f32>,
    images: Option<Images>,
    drafts: DraftTotals,
    /// Present while steps follow each other, if the session speculates.
    last_step_end: Option<Instant>,
    requests: HashMap<RequestId, RequestState>,
    /// The step that the device was given ahead, or the error with which it refused that.
    queued: Option<(Batch, Result<()>)>,
    slow_masks: SlowMasks,
    submitted: u64,
    device_sampled_tokens: u64,
    /// What [`events`](Self::events) has computed but not yet handed out.
    unread: VecDeque<Event>,
}

/// A step that has been scheduled.
struct Batch {
    chunks: Vec<Chunk>,
    decoding: usize,
    /// When the device could begin it.
    started: Instant,
    /// What computing its drafts took.
    drafting: Duration,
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
    /// The drafts that [speculation](crate::SessionOptions::speculation) has verified.
    pub drafts: u64,
    /// Their tokens.
    pub drafted_tokens: u64,
    /// Those of them that were accepted.
    pub accepted_tokens: u64,
    /// Runs of the vision tower: one for each image, or for each tile of one.
    pub encoded_views: u64,
    /// What they have taken, from the pixels to the embeddings.
    pub tower_time: Duration,
}

impl Session {
    pub(crate) fn new(
        model: Model,
        layout: Layout,
        executor: Box<dyn Executor>,
        speculator: Option<Speculator>,
    ) -> Result<Self> {
        let mut session = Self {
            scheduler: Scheduler::of(model.graph(), layout.limits.clone()),
            lora_scales: model.lora_strengths(),
            images: Images::new(&model, &layout)?,
            model,
            layout,
            executor,
            speculator,
            drafts: DraftTotals::default(),
            last_step_end: None,
            requests: HashMap::new(),
            queued: None,
            slow_masks: SlowMasks::default(),
            submitted: 0,
            device_sampled_tokens: 0,
            unread: VecDeque::new(),
        };
        session.scheduler.keeps_whole = session.model.is_encoder();
        if session.layout.serving {
            session.prepare_to_serve()?;
        }
        Ok(session)
    }

    /// The sizes that the session was given.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Queues a request. One that is accepted waits for room if it must, and never fails for lack of it.
    pub fn submit(&mut self, request: Request) -> Result<RequestId> {
        request.validate()?;
        self.check_tokens(0, &request.prompt, request.max_tokens > 0 && !request.manual)?;
        self.check_vocabulary(&request.stop_tokens)?;
        self.check_vocabulary(request.allowed_tokens.as_deref().unwrap_or_default())?;
        request.slot.map_or(Ok(()), |slot| self.check_slot(slot))?;
        request.lora_scales.as_ref().map_or(Ok(()), |scales| self.check_lora_scales(scales))?;
        let biases = request.sampling.iter().flat_map(|sampling| &sampling.bias);
        self.check_vocabulary(&Vec::from_iter(biases.map(|&(token, _)| token)))?;
        let id = RequestId(self.submitted);
        self.enqueue(id, request)?;
        self.submitted += 1;
        Ok(id)
    }

    /// Appends tokens to a [manual](Request::manual) request. The next steps compute them, and the
    /// logits that follow the last.
    pub fn feed(&mut self, request: RequestId, tokens: &[u32]) -> Result<()> {
        let not_manual = || Error::Invalid("only a manual request that is still open can be fed".into());
        let old_len = self.scheduler.sequence(request).ok_or_else(not_manual)?.tokens.len();
        if old_len > 0 && self.model.is_encoder() {
            return Err(Error::Invalid(
                "an encoder reads a text whole; give all of its tokens at once".into(),
            ));
        }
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
        let context = self.layout.context;
        if position + tokens.len() + usize::from(generates) > context {
            return Err(Error::PromptTooLong { tokens: position + tokens.len(), context });
        }
        self.check_vocabulary(tokens)
    }

    fn check_vocabulary(&self, tokens: &[u32]) -> Result<()> {
        let vocabulary = self.model.info().vocabulary;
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

    /// Whether [`step`](Self::step) has nothing to do.
    pub fn is_idle(&self) -> bool {
        self.unread.is_empty() && self.slow_masks.is_empty() && !self.scheduler.has_work()
    }

    /// Runs one micro-batch and returns its events, of which there may be none. If the device fails,
    /// every request of the step is reported as failed.
    pub fn step(&mut self) -> Vec<Event> {
        let mut events: Vec<_> = self.unread.drain(..).collect();
        self.release_held();
        let is_open = |chunk: &Chunk| self.requests.contains_key(&chunk.id);
        let queued = self.queued.take().filter(|(batch, _)| batch.chunks.iter().any(is_open));
        let (batch, submitted) = queued.unzip();
        let Some(mut batch) = batch.or_else(|| self.next_batch()) else { return events };
        let (was_queued, plans_before) = (submitted.is_some(), self.executor.counters().plans_built);
        let outcomes = match submitted {
            Some(submitted) => submitted.and_then(|()| self.finish_on_device(&batch)),
            None => self.run(&mut batch),
        };
        let done = batch.chunks.iter().filter(|_| outcomes.is_ok());
        events.extend(done.filter_map(|chunk| self.requests.get_mut(&chunk.id)?.progress(chunk)));
        let outcomes = outcomes.unwrap_or_else(|error| {
            let open = batch.chunks.iter().filter(|chunk| self.requests.contains_key(&chunk.id));
            open.map(|chunk| vec![Event::Failed { request: chunk.id, error: error.clone() }]).collect()
        });
        for outcome in outcomes {
            match outcome.last() {
                Some(&Event::Token { request, id, .. }) => self.append_or_hold(request, id),
                Some(&(Event::Finished { request, .. } | Event::Failed { request, .. })) => {
                    self.end(request);
                }
                _ => {}
            }
            events.extend(outcome);
        }
        let encoding = self.images.as_mut().map_or(Duration::ZERO, |images| std::mem::take(&mut images.time));
        let took = batch.started.elapsed().saturating_sub(encoding);
        self.scheduler.record_step_time(&batch.chunks, batch.decoding, took);
        self.slow_masks.record_step_time(took);
        self.record_cost(&batch, was_queued, plans_before);
        events
    }

    /// Runs a step that was not queued ahead, and returns the events of each chunk.
    fn run(&mut self, batch: &mut Batch) -> Result<Vec<Vec<Event>>> {
        self.add_drafts(batch)?;
        if self.executor.asynchronous().is_none() {
            return self.run_on_host(batch);
        }
        self.submit_to_device(batch)?;
        self.finish_on_device(batch)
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
            drafts: self.drafts.drafts,
            drafted_tokens: self.drafts.drafted_tokens,
            accepted_tokens: self.drafts.accepted_tokens,
            encoded_views: self.images.as_ref().map_or(0, Images::encoded_views),
            tower_time: self.images.as_ref().map_or(Duration::ZERO, Images::tower_time),
        }
    }

    /// The tokens that the device has sampled itself, for tests. This is not part of the public API.
    #[doc(hidden)]
    pub fn internal_device_sampled_tokens(&self) -> u64 {
        self.device_sampled_tokens
    }

    /// Lists the plan of the next step, timed over `repeats` runs of it; with none, nothing runs.
    /// Repeating a step spoils recurrent state, so this ends the session.
    pub fn profile(mut self, repeats: usize) -> Result<Vec<Task>> {
        let mut chunks = self.queued.take().map_or(Vec::new(), |(batch, _)| batch.chunks);
        chunks.retain(|chunk| self.requests.contains_key(&chunk.id));
        if chunks.is_empty() {
            chunks = self.scheduler.schedule();
        }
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
