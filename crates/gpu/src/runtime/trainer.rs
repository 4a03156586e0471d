//! Runs a training plan.

use std::sync::Arc;

use dacapo_graph::{Batch, Graph, Result, Task, Trainer, TrainingState, Update};

use super::profile;
use super::replay::{Options, Replay};
use super::upload::upload_weights;
use crate::driver::{Allocation, Call, Device, Queue};
use crate::plan::launch::Launch;
use crate::plan::layout::{CacheLayout, ParameterLayout, StepLayout};
use crate::plan::region::{FLAG_BYTES, Pointer, Region};
use crate::plan::training::TrainingPlan;

const PROFILED_RUNS: usize = 3;

pub struct GpuTrainer {
    // The queue is dropped first, so that nothing is freed while it still runs.
    queue: Box<dyn Queue>,
    device: Arc<Device>,
    options: Options,
    training: TrainingPlan,
    memory: Memory,
    /// Up to the loss.
    forward: Replay,
    whole: Replay,
}

struct Memory {
    weights: Allocation,
    arena: Allocation,
    caches: Allocation,
    parameters: Allocation,
    step: Allocation,
    losses: Allocation,
    flags: Allocation,
}

impl Memory {
    /// Of all but the weights.
    fn sizes(training: &TrainingPlan) -> [usize; 6] {
        let TrainingPlan { fused, plan, limits, parameters, copies, copies_at } = training;
        [
            plan.arena.size,
            CacheLayout::new(&fused.graph, limits).bytes,
            parameters.bytes(plan.bucket.tokens),
            copies_at + size_of_val(&copies[..]),
            4 * plan.bucket.tokens,
            FLAG_BYTES,
        ]
    }

    fn bytes(training: &TrainingPlan) -> usize {
        training.fused.weights.bytes() + Self::sizes(training).iter().sum::<usize>()
    }

    fn new(device: &Device, training: &TrainingPlan) -> Result<Self> {
        device.check_room(Self::bytes(training))?;
        let (weights, sizes) = (upload_weights(device, &training.fused)?, Self::sizes(training));
        let [arena, caches, parameters, step, losses, flags] = sizes.map(|bytes| device.allocate(bytes));
        Ok(Self {
            weights,
            arena: arena?,
            caches: caches?,
            parameters: parameters?,
            step: step?,
            losses: losses?,
            flags: flags?,
        })
    }

    fn calls(
        &self,
        device: &Device,
        launches: &[Launch],
        offsets: &[usize],
        timestamps: Option<&Allocation>,
    ) -> Result<Vec<Call>> {
        let base = |_, region| match region {
            Region::Weights => self.weights.address,
            Region::Buffer(buffer) => self.arena.address + offsets[buffer] as u64,
            Region::Caches => self.caches.address,
            Region::Parameters => self.parameters.address,
            Region::Step => self.step.address,
            Region::Logits => self.losses.address,
            Region::Flags => self.flags.address,
            Region::Streamed(_)
            | Region::Staging
            | Region::Inputs
            | Region::Samples
            | Region::PrefetchTokens => {
                unreachable!("a training step does not use {region:?}")
            }
        };
        device.calls(launches, base, timestamps)
    }

    fn in_parameters(&self, pointer: Pointer) -> u64 {
        self.parameters.address + pointer.offset as u64
    }
}

impl GpuTrainer {
    /// What [`new`](Self::new) would allocate.
    pub fn bytes(device: &Device, graph: Arc<Graph>, tokens: usize) -> Result<usize> {
        Ok(Memory::bytes(&TrainingPlan::new(graph, device.target(), tokens)?))
    }

    pub fn new(device: Arc<Device>, options: Options, graph: Arc<Graph>, tokens: usize) -> Result<Self> {
        let training = TrainingPlan::new(graph.clone(), device.target(), tokens)?;
        let memory = Memory::new(&device, &training)?;
        let mut queue = device.driver.queue()?;
        queue.upload(memory.flags.address, &[0; FLAG_BYTES])?;
        queue.upload(
            memory.step.address + training.copies_at as u64,
            bytemuck::cast_slice(&training.copies),
        )?;

        let calls = memory.calls(&device, &training.plan.launches, &training.plan.arena.offsets, None)?;
        let forward = training.forward().into_iter().map(|index| calls[index].clone()).collect();
        let forward = Replay::one_segment(forward).record(&mut *queue, options)?;
        let whole = Replay::one_segment(calls).record(&mut *queue, options)?;
        let mut trainer = Self { queue, device, options, training, memory, forward, whole };
        trainer.restore(TrainingState::new(&graph))?;
        Ok(trainer)
    }

    /// Returns the number of tokens.
    fn upload(&mut self, batch: Batch<'_>, update: Option<Update>) -> Result<usize> {
        let TrainingPlan { fused, plan, limits, parameters, .. } = &self.training;
        batch.as_step(&fused.graph, limits, |step, targets| {
            let mut words = Vec::new();
            StepLayout::new(plan.bucket, limits).encode(step, &mut words);
            self.queue.upload(self.memory.step.address, bytemuck::cast_slice(&words))?;
            let settings = ParameterLayout::encode(update, targets);
            self.queue.upload(self.memory.in_parameters(parameters.step), bytemuck::cast_slice(&settings))?;
            let weights = self.memory.in_parameters(parameters.row_weights(plan.bucket.tokens));
            self.queue.upload(weights, bytemuck::cast_slice(&batch.weights()))?;
            let counts = ParameterLayout::encode_chunk_counts(plan.bucket.tokens, targets.len());
            let to = self.memory.in_parameters(parameters.chunk_counts(plan.bucket.tokens));
            self.queue.upload(to, bytemuck::cast_slice(&counts))?;
            Ok(targets.len())
        })
    }

    fn download(&mut self, from: u64, count: usize) -> Result<Vec<f32>> {
        Ok(bytemuck::cast_slice(self.queue.download(from, 4 * count)?).to_vec())
    }

    fn lists(&self) -> [u64; 4] {
        self.training.parameters.lists.map(|list| self.memory.in_parameters(list))
    }
}

impl Trainer for GpuTrainer {
    fn losses(&mut self, batch: Batch<'_>) -> Result<Vec<f32>> {
        let tokens = self.upload(batch, None)?;
        self.forward.start(&mut *self.queue, None)?;
        self.download(self.memory.losses.address, tokens)
    }

    fn step(&mut self, batch: Batch<'_>, update: Option<Update>) -> Result<Vec<f32>> {
        let tokens = self.upload(batch, update)?;
        self.whole.start(&mut *self.queue, None)?;
        self.download(self.memory.losses.address, tokens)
    }

    fn state(&mut self) -> Result<TrainingState> {
        let count = self.training.parameters.count;
        let [values, gradients, means, squares] = self.lists().map(|list| self.download(list, count));
        Ok(TrainingState { values: values?, gradients: gradients?, moments: [means?, squares?] })
    }

    fn restore(&mut self, state: TrainingState) -> Result<()> {
        let TrainingState { values, gradients, moments: [means, squares] } = state;
        self.lists().into_iter().zip([values, gradients, means, squares]).try_for_each(|(to, list)| {
            assert_eq!(list.len(), self.training.parameters.count, "the state is another graph's");
            self.queue.upload(to, bytemuck::cast_slice(&list))
        })
    }

    fn profile(&mut self, batch: Batch<'_>) -> Result<Vec<Task>> {
        self.upload(batch, None)?;
        let plan = &self.training.plan;
        let launches = [&plan.launches[..], &[Launch::timestamp()]].concat();
        let timestamps = self.device.allocate(8 * launches.len())?;
        let calls = self.memory.calls(&self.device, &launches, &plan.arena.offsets, Some(&timestamps))?;
        let replay = Replay::one_segment(calls).record(&mut *self.queue, self.options)?;
        profile::time(
            &mut *self.queue,
            |queue| replay.start(queue, None),
            &launches,
            (&timestamps, self.device.driver.nanoseconds_per_tick()),
            PROFILED_RUNS,
        )
    }
}
