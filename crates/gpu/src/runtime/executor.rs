//! Builds a plan for each bucket on first use, and replays it from then on.

use std::collections::HashMap;
use std::sync::Arc;

use dacapo_graph::{
    Counters, Error, Executor, HostExecutor, Limits, Resident, Result, SampleParams, Sampled, Step, Task,
};

use super::model::LoadedModel;
use super::profile;
use super::replay::Replay;
use super::run_ahead::{self, Started};
use super::streaming::{self, PinnedWeights};
use crate::driver::{Allocation, Queue};
use crate::plan::bucket::Bucket;
use crate::plan::launch::Launch;
use crate::plan::layout::StepLayout;
use crate::plan::lower::Plan;
use crate::plan::memory::{MemorySizes, plan_within};
use crate::plan::region::{FLAG_BYTES, PREFETCH_TOKEN_BYTES, Pointer, Region};
use crate::plan::sampling::Sampler;

impl Resident for LoadedModel {
    fn executor(self: Arc<Self>, limits: Limits) -> Result<Box<dyn Executor>> {
        Ok(Box::new(GpuExecutor::new(self, limits)?))
    }
}

struct GpuExecutor {
    // The queue is dropped first, so that nothing is freed while it still runs.
    queue: Box<dyn Queue>,
    model: Arc<LoadedModel>,
    limits: Limits,
    sampler: Sampler,
    caches: Allocation,
    arena: Allocation,
    logits: Allocation,
    step: Allocation,
    samples: Allocation,
    /// The flags, and then the prefetch tokens.
    flags: Allocation,
    host: Option<HostExecutor>,
    /// The host's weights, and the slots that they pass through.
    streamed: Option<(Arc<PinnedWeights>, Allocation)>,
    /// Each with the layout in which it expects its step.
    replays: HashMap<Bucket, (Replay, StepLayout)>,
    step_words: Vec<u32>,
    started: Option<Started>,
    counters: Counters,
}

impl GpuExecutor {
    fn new(model: Arc<LoadedModel>, limits: Limits) -> Result<Self> {
        let device = &model.device;
        let sizes = MemorySizes::new(&model.program, device.target(), &limits)?;
        device.check_room(sizes.caches + sizes.scratch())?;
        let mut queue = device.driver.queue()?;
        let stream = |fused| -> Result<_> {
            let slots = device.allocate(sizes.streaming_slots)?;
            Ok((model.pinned(&mut *queue, fused, &slots)?, slots))
        };
        let mut executor = Self {
            streamed: model.program.streaming(limits.tokens, &limits).map(stream).transpose()?,
            host: model.host.as_ref().map(|host| host.executor(&limits)).transpose()?,
            queue,
            sampler: Sampler::new(model.graph(), &limits),
            caches: device.allocate(sizes.caches)?,
            arena: device.allocate(sizes.arena)?,
            logits: device.allocate(sizes.logits)?,
            step: device.allocate(sizes.step)?,
            samples: device.allocate(sizes.samples)?,
            flags: device.allocate(FLAG_BYTES + PREFETCH_TOKEN_BYTES)?,
            replays: HashMap::new(),
            step_words: Vec::new(),
            started: None,
            counters: Counters::default(),
            model,
            limits,
        };
        executor.queue.upload(executor.flags.address, &vec![0; executor.flags.bytes])?;
        Ok(executor)
    }

    fn plan(&self, bucket: Bucket) -> Result<Plan> {
        plan_within(&self.model.program, self.model.device.target(), &self.limits, bucket, self.arena.bytes)
    }

    /// `offsets` are those of a plan's buffers in the arena.
    fn base(&self, region: Region, offsets: &[usize]) -> u64 {
        match region {
            Region::Weights => self.model.weights.address,
            Region::Caches => self.caches.address,
            Region::Step => self.step.address,
            Region::Logits => self.logits.address,
            Region::Samples => self.samples.address,
            Region::Flags => self.flags.address,
            Region::PrefetchTokens => self.flags.address + FLAG_BYTES as u64,
            Region::Buffer(buffer) => self.arena.address + offsets[buffer] as u64,
            Region::Staging | Region::Parameters | Region::Streamed(_) => {
                unreachable!("{region:?} has no address here")
            }
        }
    }

    fn bind(&mut self, plan: &Plan, timestamps: Option<&Allocation>) -> Result<(Replay, StepLayout)> {
        let Plan { bucket, launches, arena } = plan;
        let fetches =
            self.streamed.as_ref().map_or(Vec::new(), |(pinned, slots)| pinned.fetches(launches, slots));
        let base = |launch, region| match region {
            Region::Streamed(matrix) => streaming::address(&fetches, launch, matrix),
            _ => self.base(region, &arena.offsets),
        };
        let calls = self.model.device.calls(launches, base, timestamps)?;
        let address = |pointer: Pointer| self.base(pointer.region, &arena.offsets) + pointer.offset as u64;
        let replay = Replay::new(launches, calls, &fetches, address, timestamps.is_some());
        Ok((replay.record(&mut *self.queue, self.model.options)?, StepLayout::new(*bucket, &self.limits)))
    }

    fn upload(&mut self, step: Step<'_>, layout: StepLayout) -> Result<()> {
        layout.encode(step, &mut self.step_words);
        self.queue.upload(self.step.address, bytemuck::cast_slice(&self.step_words))
    }

    /// Queues a step, unless run-ahead has done so already.
    fn start(&mut self, step: Step<'_>) -> Result<Bucket> {
        let is_started = self.started.take().is_some_and(|started| started.is(step));
        step.validate(self.model.graph(), &self.limits)?;
        let bucket = Bucket::of(step, &self.limits);
        if !self.replays.contains_key(&bucket) {
            let bound = self.bind(&self.plan(bucket)?, None)?;
            self.replays.insert(bucket, bound);
            self.counters.plans_built += 1;
        }
        if !is_started {
            self.upload(step, self.replays[&bucket].1)?;
            self.replays[&bucket].0.start(&mut *self.queue, self.host.as_mut().map(|host| (host, step)))?;
        }
        self.counters.steps += 1;
        self.counters.steps_run_ahead += u64::from(is_started);
        self.counters.graph_launches += self.replays[&bucket].0.graphs() as u64;
        Ok(bucket)
    }
}

impl Executor for GpuExecutor {
    fn run(&mut self, step: Step<'_>) -> Result<&[f32]> {
        self.start(step)?;
        let bytes = 4 * step.outputs() * self.model.graph().output_width();
        Ok(bytemuck::cast_slice(self.queue.download(self.logits.address, bytes)?))
    }

    fn max_sampled_rows(&self) -> usize {
        self.sampler.max_rows()
    }

    fn sample(&mut self, step: Step<'_>, params: &[SampleParams]) -> Result<Vec<Sampled>> {
        if params.is_empty() || params.len() != step.outputs() {
            let (outputs, count) = (step.outputs(), params.len());
            return Err(Error::Step(format!("{outputs} outputs have {count} sets of sampling parameters")));
        }
        let bucket = self.start(step)?;
        let (ref replay, layout) = self.replays[&bucket];
        let next = run_ahead::guess(step, self.model.graph(), &self.limits).zip(replay.only_graph());
        // One upload carries the next step, or else this one again, and behind it the sampling parameters.
        let uploaded = next.as_ref().map_or(step, |(span, _)| Step { spans: std::slice::from_ref(span) });
        layout.encode(uploaded, &mut self.step_words);
        let params_at = self.sampler.encode(params, &mut self.step_words)?;
        self.queue.upload(self.step.address, bytemuck::cast_slice(&self.step_words))?;
        let launch = self.sampler.launch(params.len(), params_at, layout);
        let calls = self.model.device.calls(&[launch], |_, region| self.base(region, &[]), None)?;
        self.queue.launch(&calls)?;

        let (from, bytes) = (self.samples.address, 4 * params.len());
        let words = match next {
            Some((_, graph)) => self.queue.download_before(from, bytes, graph)?,
            None => self.queue.download(from, bytes)?,
        };
        let sampled: Vec<_> = bytemuck::cast_slice(words).iter().map(|&word| Sampler::decode(word)).collect();
        if let (Some((span, _)), Sampled::Token(token)) = (next, sampled[0]) {
            self.started = Some(Started::new(span, token));
        }
        Ok(sampled)
    }

    fn profile(&mut self, step: Step<'_>, repeats: usize) -> Result<Vec<Task>> {
        self.started = None;
        step.validate(self.model.graph(), &self.limits)?;
        let mut plan = self.plan(Bucket::of(step, &self.limits))?;
        if repeats == 0 {
            return Ok(plan.launches.iter().map(Launch::task).collect());
        }
        plan.launches.push(Launch::timestamp());
        let timestamps = self.model.device.allocate(8 * plan.launches.len())?;
        let (replay, layout) = self.bind(&plan, Some(&timestamps))?;
        self.upload(step, layout)?;
        let start = |queue: &mut dyn Queue| replay.start(queue, self.host.as_mut().map(|host| (host, step)));
        profile::time(&mut *self.queue, start, &plan.launches, &timestamps, repeats)
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
