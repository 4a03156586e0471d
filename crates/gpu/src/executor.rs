//! Builds a plan for each bucket on first use, and replays it from then on.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dacapo_graph::{Counters, Executor, Limits, Result, Step, Task};

use crate::Target;
use crate::backend::Loaded;
use crate::bucket::Bucket;
use crate::driver::{Allocation, Call, Queue, Recording};
use crate::fusion::Fused;
use crate::launch::{Launch, Place};
use crate::lower::{Lowered, lower};
use crate::memory::{BATON_BYTES, CacheLayout, FLAG_BYTES};
use crate::step_data::StepLayout;

/// The bytes of each allocation.
pub struct Sizes {
    pub caches: usize,
    arena: usize,
    logits: usize,
    step: usize,
}

impl Sizes {
    pub fn new(fused: &Fused, target: &Target, limits: &Limits) -> Result<Self> {
        let mut arena = 0;
        for bucket in Bucket::largest(limits) {
            arena = arena.max(lower(fused, target, limits, bucket)?.arena.bytes);
        }
        Ok(Self {
            caches: CacheLayout::new(&fused.graph, limits).bytes,
            // A smaller bucket may pack worse, or cut a product that the largest one leaves whole.
            arena: arena + arena / 8 + target.multiprocessors * (128 << 10),
            logits: 4 * limits.outputs * fused.graph.output_width(),
            step: StepLayout::most_bytes(limits),
        })
    }

    pub fn scratch(&self) -> usize {
        self.arena + self.logits + self.step + FLAG_BYTES + BATON_BYTES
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
    flags: Allocation,
    plans: HashMap<Bucket, Plan>,
    step_words: Vec<u32>,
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
            flags: card.allocate(FLAG_BYTES + BATON_BYTES)?,
            plans: HashMap::new(),
            step_words: Vec::new(),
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

    /// With `stamps`, launch `i` notes its start in entry `i` there.
    fn plan(&mut self, lowered: &Lowered, stamps: Option<&Allocation>) -> Result<Plan> {
        let card = &self.loaded.card;
        if lowered.arena.bytes > self.arena.bytes {
            // The margin in `Sizes` is an estimate. Should it fall short, the earlier plans are built again.
            self.arena = card.allocate(lowered.arena.bytes)?;
            self.plans.clear();
        }
        let base = |place| match place {
            Place::Weights => self.loaded.weights.address,
            Place::Caches => self.caches.address,
            Place::Step => self.step.address,
            Place::Logits => self.logits.address,
            Place::Flags => self.flags.address,
            Place::Batons => self.flags.address + FLAG_BYTES as u64,
            Place::Buffer(buffer) => self.arena.address + lowered.arena.offsets[buffer] as u64,
            Place::Staging => unreachable!("only loading stages anything"),
        };
        let functions = card.functions(lowered.launches.iter().map(|launch| &launch.kernel))?;
        let stamp = |index: usize| stamps.map_or(0, |stamps| stamps.address + 8 * index as u64);
        let launches = lowered.launches.iter().zip(functions).enumerate();
        let calls: Vec<_> = launches
            .map(|(index, (launch, function))| Call::bind(launch, function, base, stamp(index)))
            .collect();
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
        step.validate(&self.loaded.fused.graph, &self.limits)?;
        let bucket = Bucket::of(step, &self.limits);
        if !self.plans.contains_key(&bucket) {
            let plan = self.plan(&self.lower(bucket)?, None)?;
            self.plans.insert(bucket, plan);
            self.counters.plans_built += 1;
        }
        self.upload(step, bucket)?;
        let plan = &self.plans[&bucket];
        plan.start(&mut *self.queue)?;
        self.counters.steps += 1;
        self.counters.graph_launches += u64::from(matches!(plan, Plan::Graph(_)));
        let bytes = 4 * step.outputs() * self.loaded.fused.graph.output_width();
        Ok(bytemuck::cast_slice(self.queue.download(self.logits.address, bytes)?))
    }

    /// A launch's time runs from when its predecessor has finished to when it has itself, in the plan as it is replayed.
    fn profile(&mut self, step: Step<'_>, repeats: usize) -> Result<Vec<Task>> {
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
