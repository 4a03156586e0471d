//! Builds a plan for each bucket on first use, and replays it from then on.

use std::collections::HashMap;
use std::sync::{Arc, PoisonError};

use dacapo_graph::{
    Counters, Error, Executor, HostExecutor, Limits, Result, SampleParams, Sampled, Step, Task,
};

use crate::Target;
use crate::backend::Loaded;
use crate::driver::{Allocation, Queue};
use crate::plan::bucket::Bucket;
use crate::plan::launch::{Launch, Place, Pointer};
use crate::plan::lower::{Lowered, lower};
use crate::plan::memory::{CacheLayout, FLAG_BYTES, PREFETCH_TOKEN_BYTES};
use crate::plan::program::Program;
use crate::plan::step_data::StepLayout;
use crate::runtime::draws::{self, Draws};
use crate::runtime::profile;
use crate::runtime::replay::Plan;
use crate::runtime::run_ahead::{self, Started};
use crate::runtime::streaming::{self, PinnedWeights};

/// The bytes of each allocation.
pub struct Sizes {
    pub caches: usize,
    arena: usize,
    logits: usize,
    step: usize,
    drawn: usize,
    slots: usize,
}

impl Sizes {
    pub fn new(program: &Program, target: &Target, limits: &Limits) -> Result<Self> {
        let fused = &program.plain;
        let (mut arena, draws) = (0, Draws::new(&fused.graph, limits));
        for bucket in Bucket::largest(limits) {
            arena =
                arena.max(lower(program.fused(bucket.tokens, limits), target, limits, bucket)?.arena.bytes);
        }
        Ok(Self {
            caches: CacheLayout::new(&fused.graph, limits).bytes,
            // A smaller bucket may cut a product that the largest one leaves whole.
            arena: arena + target.multiprocessors * (128 << 10),
            logits: 4 * limits.outputs * fused.graph.output_width(),
            step: StepLayout::most_bytes(limits) + draws.most_step_bytes(),
            drawn: draws.bytes(),
            slots: program.streaming(limits.tokens, limits).map_or(0, streaming::slot_bytes),
        })
    }

    pub fn scratch(&self) -> usize {
        self.arena + self.logits + self.step + self.drawn + self.slots + FLAG_BYTES + PREFETCH_TOKEN_BYTES
    }
}

pub struct GpuExecutor {
    // The queue goes first, so that nothing is freed while it still runs.
    queue: Box<dyn Queue>,
    loaded: Arc<Loaded>,
    limits: Limits,
    caches: Allocation,
    arena: Allocation,
    logits: Allocation,
    step: Allocation,
    drawn: Allocation,
    flags: Allocation,
    host: Option<HostExecutor>,
    /// The host's weights, and the slots that they pass through.
    streamed: Option<(Arc<PinnedWeights>, Allocation)>,
    plans: HashMap<Bucket, Plan>,
    step_words: Vec<u32>,
    started: Option<Started>,
    counters: Counters,
}

impl GpuExecutor {
    pub fn new(loaded: Arc<Loaded>, limits: Limits) -> Result<Self> {
        let card = &loaded.card;
        let sizes = Sizes::new(&loaded.program, card.driver.target(), &limits)?;
        card.check_room(sizes.caches + sizes.scratch())?;
        let mut queue = card.driver.queue()?;
        let stream = |fused| -> Result<_> {
            let slots = card.allocate(sizes.slots)?;
            let pinned = match &mut *loaded.pinned.lock().unwrap_or_else(PoisonError::into_inner) {
                Some(pinned) => pinned.clone(),
                none => none.insert(Arc::new(PinnedWeights::new(card, &mut *queue, fused, &slots)?)).clone(),
            };
            Ok((pinned, slots))
        };
        let mut executor = Self {
            streamed: loaded.program.streaming(limits.tokens, &limits).map(stream).transpose()?,
            host: loaded.host.as_ref().map(|host| host.executor(&limits)).transpose()?,
            queue,
            caches: card.allocate(sizes.caches)?,
            arena: card.allocate(sizes.arena)?,
            logits: card.allocate(sizes.logits)?,
            step: card.allocate(sizes.step)?,
            drawn: card.allocate(sizes.drawn)?,
            flags: card.allocate(FLAG_BYTES + PREFETCH_TOKEN_BYTES)?,
            plans: HashMap::new(),
            step_words: Vec::new(),
            started: None,
            counters: Counters::default(),
            loaded,
            limits,
        };
        executor.queue.upload(executor.flags.address, &vec![0; executor.flags.bytes])?;
        Ok(executor)
    }

    fn lower(&self, bucket: Bucket) -> Result<Lowered> {
        let fused = self.loaded.program.fused(bucket.tokens, &self.limits);
        lower(fused, self.loaded.card.driver.target(), &self.limits, bucket)
    }

    /// `offsets` are those of the buffers.
    fn base(&self, place: Place, offsets: &[usize]) -> u64 {
        match place {
            Place::Weights => self.loaded.weights.address,
            Place::Caches => self.caches.address,
            Place::Step => self.step.address,
            Place::Logits => self.logits.address,
            Place::Draws => self.drawn.address,
            Place::Flags => self.flags.address,
            Place::PrefetchTokens => self.flags.address + FLAG_BYTES as u64,
            Place::Buffer(buffer) => self.arena.address + offsets[buffer] as u64,
            Place::Staging | Place::Parameters | Place::Streamed(_) => {
                unreachable!("{place:?} has no address here")
            }
        }
    }

    fn plan(&mut self, Lowered { launches, arena }: &Lowered, stamps: Option<&Allocation>) -> Result<Plan> {
        if arena.bytes > self.arena.bytes {
            // The margin in `Sizes` is an estimate. Should it fall short, the earlier plans are built again.
            self.arena = self.loaded.card.allocate(arena.bytes)?;
            self.plans.clear();
        }
        let fetches =
            self.streamed.as_ref().map_or(Vec::new(), |(pinned, slots)| pinned.fetches(launches, slots));
        let base = |launch, place| match place {
            Place::Streamed(matrix) => streaming::address(&fetches, launch, matrix),
            _ => self.base(place, &arena.offsets),
        };
        let calls = self.loaded.card.calls(launches, base, stamps)?;
        let address = |pointer: Pointer| self.base(pointer.place, &arena.offsets) + pointer.offset as u64;
        let plan = Plan::new(launches, calls, &fetches, address, stamps.is_some());
        if self.loaded.options.graphs { plan.record(&mut *self.queue) } else { Ok(plan) }
    }

    fn upload(&mut self, step: Step<'_>, bucket: Bucket) -> Result<()> {
        StepLayout::new(bucket, &self.limits).encode(step, &mut self.step_words);
        self.queue.upload(self.step.address, bytemuck::cast_slice(&self.step_words))
    }

    /// Sets a step going, unless it was guessed and has been.
    fn start(&mut self, step: Step<'_>) -> Result<Bucket> {
        let is_started = self.started.take().is_some_and(|started| started.is(step));
        step.validate(&self.loaded.program.plain.graph, &self.limits)?;
        let bucket = Bucket::of(step, &self.limits);
        if !self.plans.contains_key(&bucket) {
            let plan = self.plan(&self.lower(bucket)?, None)?;
            self.plans.insert(bucket, plan);
            self.counters.plans_built += 1;
        }
        if !is_started {
            self.upload(step, bucket)?;
            self.plans[&bucket].start(&mut *self.queue, self.host.as_mut().map(|host| (host, step)))?;
        }
        self.counters.steps += 1;
        self.counters.graph_launches += self.plans[&bucket].graphs() as u64;
        Ok(bucket)
    }

    fn draws(&self) -> Draws {
        Draws::new(&self.loaded.program.plain.graph, &self.limits)
    }
}

impl Executor for GpuExecutor {
    fn run(&mut self, step: Step<'_>) -> Result<&[f32]> {
        self.start(step)?;
        let bytes = 4 * step.outputs() * self.loaded.program.plain.graph.output_width();
        Ok(bytemuck::cast_slice(self.queue.download(self.logits.address, bytes)?))
    }

    fn max_sampled_rows(&self) -> usize {
        self.draws().most_rows()
    }

    fn sample(&mut self, step: Step<'_>, draws: &[SampleParams]) -> Result<Vec<Sampled>> {
        if draws.is_empty() || draws.len() != step.outputs() {
            return Err(Error::Step(format!("{} outputs have {} draws", step.outputs(), draws.len())));
        }
        let bucket = self.start(step)?;
        let next = self.plans[&bucket].recording().and_then(|recording| {
            run_ahead::guess(step, &self.loaded.program.plain.graph, &self.limits).zip(Some(recording))
        });
        // The draws travel behind the next step, or else behind this one again.
        let layout = StepLayout::new(bucket, &self.limits);
        layout.encode(
            next.as_ref().map_or(step, |(span, _)| Step { spans: std::slice::from_ref(span) }),
            &mut self.step_words,
        );
        let at = self.draws().encode(draws, &mut self.step_words)?;
        self.queue.upload(self.step.address, bytemuck::cast_slice(&self.step_words))?;
        let launch = self.draws().launch(draws.len(), at, layout);
        let calls = self.loaded.card.calls(&[launch], |_, place| self.base(place, &[]), None)?;
        self.queue.launch(&calls)?;

        let (from, bytes) = (self.drawn.address, 4 * draws.len());
        let words = match next {
            Some((_, recording)) => self.queue.download_before(from, bytes, recording)?,
            None => self.queue.download(from, bytes)?,
        };
        let drawn: Vec<_> = bytemuck::cast_slice(words).iter().map(|&word| draws::decode(word)).collect();
        if let (Some((span, _)), Sampled::Token(token)) = (next, drawn[0]) {
            self.started = Some(Started::new(span, token));
        }
        Ok(drawn)
    }

    fn profile(&mut self, step: Step<'_>, repeats: usize) -> Result<Vec<Task>> {
        self.started = None;
        step.validate(&self.loaded.program.plain.graph, &self.limits)?;
        let bucket = Bucket::of(step, &self.limits);
        let mut lowered = self.lower(bucket)?;
        if repeats == 0 {
            return Ok(lowered.launches.iter().map(profile::task).collect());
        }
        lowered.launches.push(Launch::new("timestamp", 32));
        let stamps = self.loaded.card.allocate(8 * lowered.launches.len())?;
        let plan = self.plan(&lowered, Some(&stamps))?;
        self.upload(step, bucket)?;
        let start = |queue: &mut dyn Queue| plan.start(queue, self.host.as_mut().map(|host| (host, step)));
        profile::time(&mut *self.queue, start, &lowered.launches, &stamps, repeats)
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
