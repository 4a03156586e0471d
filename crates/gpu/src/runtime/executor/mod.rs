//! Builds a plan for each bucket on first use, and replays it from then on.

mod asynchronous;
mod cache_access;

use std::collections::HashMap;
use std::sync::Arc;

use dacapo_graph::{
    AsyncExecutor, CacheAccess, Counters, DeviceRows, Entry, Error, Executor, Forwarded, HostExecutor,
    InputId, Limits, Resident, Result, Rewind, Step, Task,
};

use super::model::LoadedModel;
use super::profile;
use super::replay::{Partners, Replay};
use super::streaming::{self, PinnedWeights};
use crate::driver::{Allocation, Call, Function, Queue};
use crate::plan::bucket::Bucket;
use crate::plan::launch::Launch;
use crate::plan::layout::{CacheLayout, InputLayout, StepLayout, Upload};
use crate::plan::lower::Plan;
use crate::plan::memory::{MemorySizes, plan_within};
use crate::plan::persistent;
use crate::plan::region::{FLAG_BYTES, PREFETCH_TOKEN_BYTES, Pointer, Region};
use crate::plan::sampling::{Results, Sampler, forward_tokens};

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
    sampler: Option<Sampler>,
    caches: Allocation,
    arena: Allocation,
    logits: Allocation,
    step: Allocation,
    inputs: (InputLayout, Allocation),
    samples: Allocation,
    /// The flags, and then the prefetch tokens.
    flags: Allocation,
    host: Option<HostExecutor>,
    /// The host's weights, and the slots that they pass through.
    streamed: Option<(Arc<PinnedWeights>, Allocation)>,
    /// Each with the layout in which it expects its step.
    replays: HashMap<(Entry, Bucket), (Replay, StepLayout)>,
    rewinds: HashMap<Bucket, (Replay, StepLayout)>,
    /// The bucket and the tokens of the last step, if it can be rewound.
    rewindable: Option<(Bucket, usize)>,
    step_words: Vec<u32>,
    /// The kernels that run outside any plan. Each has one config for a model, so its name tells it apart.
    functions: HashMap<&'static str, Function>,
    /// The rows of logits of the last step.
    outputs: usize,
    /// Those of the last readouts, and whether they are still to be waited for.
    results: Option<Results>,
    is_reading: bool,
    counters: Counters,
}

impl GpuExecutor {
    fn new(model: Arc<LoadedModel>, limits: Limits) -> Result<Self> {
        if limits.deterministic && model.rank.as_ref().is_some_and(|rank| rank.order_matters) {
            let cause = "over more than two GPUs, the order of NCCL's sums depends on the step";
            return Err(Error::Unsupported(format!("{cause}; drop --deterministic, or use -sm layer")));
        }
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
            caches: device
                .allocate_in_parts(sizes.caches, &CacheLayout::new(model.graph(), &limits).starts())?,
            arena: device.allocate(sizes.arena)?,
            logits: device.allocate(sizes.logits)?,
            step: device.allocate(sizes.step)?,
            inputs: (InputLayout::new(model.graph(), &limits), device.allocate(sizes.inputs)?),
            samples: device.allocate(sizes.samples)?,
            flags: device.allocate(FLAG_BYTES + PREFETCH_TOKEN_BYTES)?,
            replays: HashMap::new(),
            rewinds: HashMap::new(),
            rewindable: None,
            step_words: Vec::new(),
            functions: HashMap::new(),
            outputs: 0,
            results: None,
            is_reading: false,
            counters: Counters::default(),
            model,
            limits,
        };
        executor.queue.upload(executor.flags.address, &vec![0; executor.flags.bytes])?;
        executor.upload_inputs(executor.inputs.0.zeros())?;
        Ok(executor)
    }

    fn plan(&self, entry: Entry, bucket: Bucket) -> Result<Plan> {
        plan_within(
            &self.model.program,
            self.model.device.target(),
            &self.limits,
            (entry, bucket),
            self.arena.bytes,
        )
    }

    /// `offsets` are those of a plan's buffers in the arena.
    fn base(&self, region: Region, offsets: &[usize]) -> u64 {
        match region {
            Region::Weights => self.model.weights.address,
            Region::Caches => self.caches.address,
            Region::Step => self.step.address,
            Region::Inputs => self.inputs.1.address,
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

    /// `launches` are some or all of the plan's. It is to run the steps of `steps`.
    fn bind(
        &mut self,
        plan: &Plan,
        launches: &[Launch],
        steps: Bucket,
        timestamps: Option<&Allocation>,
    ) -> Result<(Replay, StepLayout)> {
        let Plan { bucket, arena, .. } = plan;
        let launches = &persistent::merge(launches, self.model.device.target());
        let fetches =
            self.streamed.as_ref().map_or(Vec::new(), |(pinned, slots)| pinned.fetches(launches, slots));
        let base = |launch, region| match region {
            Region::Streamed(matrix) => streaming::address(&fetches, launch, matrix),
            _ => self.base(region, &arena.offsets),
        };
        let calls = self.model.device.calls(launches, base, timestamps)?;
        let address = |pointer: Pointer| self.base(pointer.region, &arena.offsets) + pointer.offset as u64;
        let rank = self.model.rank.as_ref().map(|rank| (rank, steps));
        let replay = Replay::new(launches, calls, &fetches, address, timestamps.is_some(), rank);
        Ok((replay.record(&mut *self.queue, self.model.options)?, StepLayout::new(*bucket, &self.limits)))
    }

    /// Of a pointer outside the arena.
    fn address(&self, pointer: Pointer) -> u64 {
        self.base(pointer.region, &[]) + pointer.offset as u64
    }

    /// Queues launches that belong to no plan.
    fn launch(&mut self, launches: &[Launch]) -> Result<()> {
        let kernels = launches.iter().map(|launch| &launch.kernel);
        if !kernels.clone().all(|kernel| self.functions.contains_key(kernel.name())) {
            let functions = self.model.device.functions(kernels.clone())?;
            self.functions.extend(kernels.map(|kernel| kernel.name()).zip(functions));
        }
        let bind = |launch: &Launch| {
            Call::bind(launch, self.functions[launch.kernel.name()], |region| self.base(region, &[]), || 0)
        };
        self.queue.launch(&Vec::from_iter(launches.iter().map(bind)))
    }

    fn upload_inputs(&mut self, parts: Vec<Upload<'_>>) -> Result<()> {
        parts.iter().try_for_each(|(offset, values)| {
            self.queue.upload(self.inputs.1.address + *offset as u64, bytemuck::cast_slice(values))
        })
    }

    fn upload(&mut self, step: Step<'_>, forwarded: &[Forwarded], layout: StepLayout) -> Result<()> {
        layout.encode(step, &mut self.step_words);
        let forward =
            (!forwarded.is_empty()).then(|| forward_tokens(step, forwarded, layout, &mut self.step_words));
        self.queue.upload(self.step.address, bytemuck::cast_slice(&self.step_words))?;
        forward.map_or(Ok(()), |launch| self.launch(&[launch]))
    }

    /// A step's bucket, whose plan is built if it is new.
    fn planned_bucket(&mut self, entry: Entry, step: Step<'_>) -> Result<Bucket> {
        step.validate_for(entry, self.model.graph(), &self.limits)?;
        let bucket = Bucket::of(step, &self.limits);
        if !self.replays.contains_key(&(entry, bucket)) {
            let plan = self.plan(entry, bucket)?;
            if !plan.rewind.is_empty() {
                let bound = self.bind(&plan, &plan.rewind, bucket, None)?;
                self.rewinds.insert(bucket, bound);
            }
            let bound = self.bind(&plan, &plan.launches, bucket, None)?;
            self.replays.insert((entry, bucket), bound);
            self.counters.plans_built += 1;
        }
        Ok(bucket)
    }

    /// Queues a step.
    fn start(&mut self, entry: Entry, step: Step<'_>, forwarded: &[Forwarded]) -> Result<()> {
        let bucket = self.planned_bucket(entry, step)?;
        self.upload_inputs(self.inputs.0.encode(step, None))?;
        self.replay((entry, bucket), step, forwarded)
    }

    /// Queues a step that has its plan and its inputs.
    fn replay(
        &mut self,
        (entry, bucket): (Entry, Bucket),
        step: Step<'_>,
        forwarded: &[Forwarded],
    ) -> Result<()> {
        self.upload(step, forwarded, self.replays[&(entry, bucket)].1)?;
        let partners = Partners { step, host: self.host.as_mut(), rank: self.model.rank.as_ref() };
        self.replays[&(entry, bucket)].0.start(&mut *self.queue, Some(partners))?;
        self.outputs = step.outputs();
        self.rewindable = self.limits.can_rewind(step).then(|| (bucket, step.tokens()));
        self.counters.steps += 1;
        self.counters.graph_launches += self.replays[&(entry, bucket)].0.graphs() as u64;
        Ok(())
    }

    /// Those of the last step.
    fn logit_rows(&self) -> DeviceRows {
        DeviceRows {
            address: self.logits.address,
            bytes: 4 * self.outputs * self.model.graph().output_width(),
        }
    }

    fn download_logits(&mut self) -> Result<&[f32]> {
        let DeviceRows { address, bytes } = self.logit_rows();
        Ok(bytemuck::cast_slice(self.queue.download(address, bytes)?))
    }
}

impl Executor for GpuExecutor {
    fn run(&mut self, step: Step<'_>) -> Result<&[f32]> {
        self.run_entry(Entry::Model, step)
    }

    fn run_entry(&mut self, entry: Entry, step: Step<'_>) -> Result<&[f32]> {
        self.start(entry, step, &[])?;
        self.download_logits()
    }

    fn run_on_device(&mut self, step: Step<'_>) -> Result<Option<DeviceRows>> {
        self.start(Entry::Model, step, &[])?;
        self.queue.finish().map(|()| Some(self.logit_rows()))
    }

    fn run_with_input(&mut self, step: Step<'_>, input: InputId, rows: DeviceRows) -> Result<&[f32]> {
        let bucket = self.planned_bucket(Entry::Model, step)?;
        let row_bytes = 4 * self.model.graph()[input].width;
        if rows.bytes != step.tokens() * row_bytes {
            return Err(Error::Step("its input has not one row for each token".into()));
        }
        self.upload_inputs(self.inputs.0.encode(step, Some(input)))?;
        let table = self.address(self.inputs.0.table(input).plus(row_bytes));
        self.queue.copy(table, rows.address, rows.bytes)?;
        self.replay((Entry::Model, bucket), step, &[])?;
        self.download_logits()
    }

    fn rewind(&mut self, spans: &[Rewind]) -> Result<()> {
        let last = self.rewindable.and_then(|(bucket, rows)| Some((self.rewinds.get(&bucket)?, rows)));
        let ((replay, layout), rows) = last.ok_or_else(|| Error::Step("it cannot be rewound".into()))?;
        Rewind::validate(spans, rows, &self.limits)?;
        layout.encode_rewind(spans, &mut self.step_words);
        self.queue.upload(self.step.address, bytemuck::cast_slice(&self.step_words))?;
        self.counters.graph_launches += replay.graphs() as u64;
        replay.start(&mut *self.queue, None)
    }

    fn asynchronous(&mut self) -> Option<&mut dyn AsyncExecutor> {
        self.sampler.is_some().then_some(self)
    }

    fn cache_access(&mut self) -> Option<&mut dyn CacheAccess> {
        Some(self)
    }

    fn profile(&mut self, step: Step<'_>, repeats: usize) -> Result<Vec<Task>> {
        step.validate(self.model.graph(), &self.limits)?;
        let mut plan = self.plan(Entry::Model, Bucket::of(step, &self.limits))?;
        if repeats == 0 {
            return Ok(plan.launches.iter().map(Launch::task).collect());
        }
        plan.launches.push(Launch::timestamp());
        let timestamps = self.model.device.allocate(8 * plan.launches.len())?;
        let (replay, layout) = self.bind(&plan, &plan.launches, plan.bucket, Some(&timestamps))?;
        self.upload_inputs(self.inputs.0.encode(step, None))?;
        self.upload(step, &[], layout)?;
        let start = |queue: &mut dyn Queue| {
            replay.start(queue, Some(Partners { step, host: self.host.as_mut(), rank: None }))
        };
        let tick = self.model.device.driver.nanoseconds_per_tick();
        profile::time(&mut *self.queue, start, &plan.launches, (&timestamps, tick), repeats)
    }

    fn counters(&self) -> Counters {
        self.counters
    }
}
