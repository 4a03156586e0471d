//! Builds a plan for each bucket on first use, and replays it from then on.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dacapo_graph::{Counters, Draw, Drawn, Error, Executor, Limits, Result, Step, Task};

use crate::Target;
use crate::backend::Loaded;
use crate::bucket::Bucket;
use crate::draws::{self, Draws};
use crate::driver::{Allocation, Call, Queue, Recording};
use crate::fusion::Fused;
use crate::launch::{Launch, Place};
use crate::lower::{Lowered, lower};
use crate::memory::{BATON_BYTES, CacheLayout, FLAG_BYTES};
use crate::run_ahead::{self, Started};
use crate::step_data::StepLayout;

/// The bytes of each allocation.
pub struct Sizes {
    pub caches: usize,
    arena: usize,
    logits: usize,
    step: usize,
    drawn: usize,
}

impl Sizes {
    pub fn new(fused: &Fused, target: &Target, limits: &Limits) -> Result<Self> {
        let (mut arena, draws) = (0, Draws::new(&fused.graph, limits));
        for bucket in Bucket::largest(limits) {
            arena = arena.max(lower(fused, target, limits, bucket)?.arena.bytes);
        }
        Ok(Self {
            caches: CacheLayout::new(&fused.graph, limits).bytes,
            // A smaller bucket may cut a product that the largest one leaves whole.
            arena: arena + target.multiprocessors * (128 << 10),
            logits: 4 * limits.outputs * fused.graph.output_width(),
            step: StepLayout::most_bytes(limits) + draws.most_step_bytes(),
            drawn: draws.bytes(),
        })
    }

    pub fn scratch(&self) -> usize {
        self.arena + self.logits + self.step + self.drawn + FLAG_BYTES + BATON_BYTES
    }
}

enum Plan {
    Graph(Recording),
    Direct(Vec<Call>),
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
    plans: HashMap<Bucket, Plan>,
    step_words: Vec<u32>,
    started: Option<Started>,
    counters: Counters,
}

impl GpuExecutor {
    pub fn new(loaded: Arc<Loaded>, limits: Limits) -> Result<Self> {
        let card = &loaded.card;
        let sizes = Sizes::new(&loaded.fused, card.driver.target(), &limits)?;
        card.check_room(sizes.caches + sizes.scratch())?;
        let mut executor = Self {
            queue: card.driver.queue()?,
            caches: card.allocate(sizes.caches)?,
            arena: card.allocate(sizes.arena)?,
            logits: card.allocate(sizes.logits)?,
            step: card.allocate(sizes.step)?,
            drawn: card.allocate(sizes.drawn)?,
            flags: card.allocate(FLAG_BYTES + BATON_BYTES)?,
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
        lower(&self.loaded.fused, self.loaded.card.driver.target(), &self.limits, bucket)
    }

    /// `offsets` are those of the buffers. With `stamps`, launch `i` notes its start in entry `i` there.
    fn calls(
        &self,
        launches: &[Launch],
        offsets: &[usize],
        stamps: Option<&Allocation>,
    ) -> Result<Vec<Call>> {
        let base = |place| match place {
            Place::Weights => self.loaded.weights.address,
            Place::Caches => self.caches.address,
            Place::Step => self.step.address,
            Place::Logits => self.logits.address,
            Place::Draws => self.drawn.address,
            Place::Flags => self.flags.address,
            Place::Batons => self.flags.address + FLAG_BYTES as u64,
            Place::Buffer(buffer) => self.arena.address + offsets[buffer] as u64,
            Place::Staging => unreachable!("only loading stages anything"),
        };
        let functions = self.loaded.card.functions(launches.iter().map(|launch| &launch.kernel))?;
        let stamp = |index: usize| stamps.map_or(0, |stamps| stamps.address + 8 * index as u64);
        let launches = launches.iter().zip(functions).enumerate();
        Ok(launches
            .map(|(index, (launch, function))| Call::bind(launch, function, base, stamp(index)))
            .collect())
    }

    fn plan(&mut self, lowered: &Lowered, stamps: Option<&Allocation>) -> Result<Plan> {
        if lowered.arena.bytes > self.arena.bytes {
            // The margin in `Sizes` is an estimate. Should it fall short, the earlier plans are built again.
            self.arena = self.loaded.card.allocate(lowered.arena.bytes)?;
            self.plans.clear();
        }
        let calls = self.calls(&lowered.launches, &lowered.arena.offsets, stamps)?;
        Ok(if self.loaded.options.graphs {
            Plan::Graph(self.queue.record(&calls)?)
        } else {
            Plan::Direct(calls)
        })
    }

    fn upload(&mut self, step: Step<'_>, bucket: Bucket) -> Result<()> {
        StepLayout::new(bucket, &self.limits).encode(step, &mut self.step_words);
        self.queue.upload(self.step.address, bytemuck::cast_slice(&self.step_words))
    }

    /// Sets a step going, unless it was guessed and has been.
    fn start(&mut self, step: Step<'_>) -> Result<Bucket> {
        let is_started = self.started.take().is_some_and(|started| started.is(step));
        step.validate(&self.loaded.fused.graph, &self.limits)?;
        let bucket = Bucket::of(step, &self.limits);
        if !self.plans.contains_key(&bucket) {
            let plan = self.plan(&self.lower(bucket)?, None)?;
            self.plans.insert(bucket, plan);
            self.counters.plans_built += 1;
        }
        if !is_started {
            self.upload(step, bucket)?;
            self.plans[&bucket].start(&mut *self.queue)?;
        }
        self.counters.steps += 1;
        self.counters.graph_launches += u64::from(self.loaded.options.graphs);
        Ok(bucket)
    }

    fn draws(&self) -> Draws {
        Draws::new(&self.loaded.fused.graph, &self.limits)
    }
}

impl Plan {
    fn start(&self, queue: &mut dyn Queue) -> Result<()> {
        match self {
            Self::Graph(recording) => queue.replay(*recording),
            Self::Direct(calls) => queue.launch(calls),
        }
    }
}

impl Executor for GpuExecutor {
    fn run(&mut self, step: Step<'_>) -> Result<&[f32]> {
        self.start(step)?;
        let bytes = 4 * step.outputs() * self.loaded.fused.graph.output_width();
        Ok(bytemuck::cast_slice(self.queue.download(self.logits.address, bytes)?))
    }

    fn most_draws(&self) -> usize {
        self.draws().most_rows()
    }

    fn draw(&mut self, step: Step<'_>, draws: &[Draw]) -> Result<Vec<Drawn>> {
        if draws.is_empty() || draws.len() != step.outputs() {
            return Err(Error::Step(format!("{} outputs have {} draws", step.outputs(), draws.len())));
        }
        let bucket = self.start(step)?;
        let next = match self.plans[&bucket] {
            Plan::Graph(recording) => {
                run_ahead::guess(step, &self.loaded.fused.graph, &self.limits).zip(Some(recording))
            }
            Plan::Direct(_) => None,
        };
        // The draws travel behind the next step, or else behind this one again.
        let layout = StepLayout::new(bucket, &self.limits);
        layout.encode(
            next.as_ref().map_or(step, |(span, _)| Step { spans: std::slice::from_ref(span) }),
            &mut self.step_words,
        );
        let at = self.draws().encode(draws, &mut self.step_words)?;
        self.queue.upload(self.step.address, bytemuck::cast_slice(&self.step_words))?;
        let calls = self.calls(&[self.draws().launch(draws.len(), at, layout)], &[], None)?;
        self.queue.launch(&calls)?;

        let (from, bytes) = (self.drawn.address, 4 * draws.len());
        let words = match next {
            Some((_, recording)) => self.queue.download_before(from, bytes, recording)?,
            None => self.queue.download(from, bytes)?,
        };
        let drawn: Vec<_> = bytemuck::cast_slice(words).iter().map(|&word| draws::decode(word)).collect();
        if let (Some((span, _)), Drawn::Token(token)) = (next, drawn[0]) {
            self.started = Some(Started::new(span, token));
        }
        Ok(drawn)
    }

    /// A launch's time runs from when its predecessor has finished to when it has itself, in the plan as it is replayed.
    fn profile(&mut self, step: Step<'_>, repeats: usize) -> Result<Vec<Task>> {
        self.started = None;
        step.validate(&self.loaded.fused.graph, &self.limits)?;
        let bucket = Bucket::of(step, &self.limits);
        let mut lowered = self.lower(bucket)?;
        let task = |launch: &Launch| Task {
            ops: launch.ops.clone(),
            detail: launch.detail(),
            bytes: launch.bytes as u64,
            time: None,
        };
        let mut tasks: Vec<_> = lowered.launches.iter().map(task).collect();
        if repeats == 0 {
            return Ok(tasks);
        }
        lowered.launches.push(Launch::new("stamp", 32));
        let stamps = self.loaded.card.allocate(8 * lowered.launches.len())?;
        let plan = self.plan(&lowered, Some(&stamps))?;
        self.upload(step, bucket)?;
        plan.start(&mut *self.queue)?; // to warm up
        for _ in 0..repeats {
            plan.start(&mut *self.queue)?;
            let starts: &[u64] = bytemuck::cast_slice(self.queue.download(stamps.address, stamps.bytes)?);
            for (task, pair) in tasks.iter_mut().zip(starts.windows(2)) {
                *task.time.get_or_insert_default() += Duration::from_nanos(pair[1].saturating_sub(pair[0]));
            }
        }
        tasks.iter_mut().for_each(|task| task.time = task.time.map(|total| total.div_f64(repeats as f64)));
        Ok(tasks)
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
