//! A training step as one plan, from the parameters' packing to their update.

pub mod parameters;

use std::sync::Arc;

use dacapo_graph::{Batch, Graph, Limits, Result, Task, Trainer, TrainingState, Update};

use self::parameters::Parameters;
use crate::Target;
use crate::backend::Options;
use crate::driver::{Allocation, Call, Card, Queue};
use crate::plan::bucket::Bucket;
use crate::plan::fusion::Fused;
use crate::plan::launch::{Launch, Place};
use crate::plan::lower::{Lowered, lower};
use crate::plan::memory::{CacheLayout, FLAG_BYTES};
use crate::plan::step_data::StepLayout;
use crate::runtime::profile;
use crate::runtime::repack;
use crate::runtime::replay::Plan;

const PROFILED_RUNS: usize = 3;

/// A step's launches, before anything is allocated.
pub struct Blueprint {
    pub fused: Fused,
    pub lowered: Lowered,
    limits: Limits,
    bucket: Bucket,
    parameters: Parameters,
    /// Of the parameters. The list lies behind the step's data.
    copies: Vec<[u64; 7]>,
}

impl Blueprint {
    pub fn new(graph: Arc<Graph>, target: &Target, tokens: usize) -> Result<Self> {
        let (limits, bucket) = (Batch::limits(&graph, tokens), Bucket { tokens, outputs: 0, decode: false });
        let (parameters, fused) = (Parameters::new(&graph), Fused::new(graph));
        let (mut lowered, copies) = (lower(&fused, target, &limits, bucket)?, parameters::copies(&fused));
        lowered.launches.insert(0, parameters.pack(Place::Step.at(Self::copies_at(&limits)), copies.len()));
        lowered.launches.extend(parameters.update(target));
        Ok(Self { fused, lowered, limits, bucket, parameters, copies })
    }

    fn copies_at(limits: &Limits) -> usize {
        StepLayout::most_bytes(limits).next_multiple_of(8)
    }
}

pub struct GpuTrainer {
    // The queue goes first, so that nothing is freed while it still runs.
    queue: Box<dyn Queue>,
    card: Arc<Card>,
    options: Options,
    blueprint: Blueprint,
    memory: Vec<(Place, Allocation)>,
    /// Up to the loss, and whole.
    plans: Vec<Plan>,
}

impl GpuTrainer {
    pub fn new(card: Arc<Card>, options: Options, graph: Arc<Graph>, tokens: usize) -> Result<Self> {
        let blueprint = Blueprint::new(graph.clone(), card.driver.target(), tokens)?;
        let (copies, copies_at) =
            (bytemuck::cast_slice(&blueprint.copies), Blueprint::copies_at(&blueprint.limits));
        let sizes = [
            (Place::Buffer(0), blueprint.lowered.arena.bytes),
            (Place::Caches, CacheLayout::new(&graph, &blueprint.limits).bytes),
            (Place::Parameters, blueprint.parameters.bytes(tokens)),
            (Place::Step, copies_at + copies.len()),
            (Place::Logits, 4 * tokens),
            (Place::Flags, FLAG_BYTES),
        ];
        card.check_room(
            blueprint.fused.weights.bytes() + sizes.iter().map(|(_, bytes)| bytes).sum::<usize>(),
        )?;
        let mut memory = vec![(Place::Weights, repack::upload(&card, &blueprint.fused)?)];
        for (place, bytes) in sizes {
            memory.push((place, card.allocate(bytes)?));
        }
        let mut queue = card.driver.queue()?;
        queue.upload(address(&memory, Place::Flags), &[0; FLAG_BYTES])?;
        queue.upload(address(&memory, Place::Step) + copies_at as u64, copies)?;

        let mut trainer = Self { queue, card, options, blueprint, memory, plans: Vec::new() };
        trainer.restore(TrainingState::new(&graph))?;
        let launches = &trainer.blueprint.lowered.launches;
        let calls = trainer.calls(launches, None)?;
        let loss =
            launches.iter().position(|launch| launch.kernel.name == "loss").expect("a step has a loss");
        for calls in [calls[..=loss].to_vec(), calls] {
            let plan = trainer.plan(calls)?;
            trainer.plans.push(plan);
        }
        Ok(trainer)
    }

    fn calls(&self, launches: &[Launch], stamps: Option<&Allocation>) -> Result<Vec<Call>> {
        let base = |_, place| match place {
            Place::Buffer(buffer) => {
                address(&self.memory, Place::Buffer(0)) + self.blueprint.lowered.arena.offsets[buffer] as u64
            }
            _ => address(&self.memory, place),
        };
        self.card.calls(launches, base, stamps)
    }

    fn plan(&mut self, calls: Vec<Call>) -> Result<Plan> {
        let plan = Plan::whole(calls);
        if self.options.graphs { plan.record(&mut *self.queue) } else { Ok(plan) }
    }

    /// Returns the number of tokens.
    fn upload(&mut self, batch: Batch<'_>, update: Option<Update>) -> Result<usize> {
        let Blueprint { fused, limits, bucket, parameters, .. } = &self.blueprint;
        batch.as_step(&fused.graph, limits, |step, targets| {
            let mut words = Vec::new();
            StepLayout::new(*bucket, limits).encode(step, &mut words);
            self.queue.upload(address(&self.memory, Place::Step), bytemuck::cast_slice(&words))?;
            let to = address(&self.memory, Place::Parameters) + parameters.step.offset as u64;
            self.queue.upload(to, bytemuck::cast_slice(&Parameters::encode(update, targets)))?;
            Ok(targets.len())
        })
    }

    fn run(&mut self, plan: usize, batch: Batch<'_>, update: Option<Update>) -> Result<Vec<f32>> {
        let tokens = self.upload(batch, update)?;
        self.plans[plan].start(&mut *self.queue, None)?;
        self.download(address(&self.memory, Place::Logits), tokens)
    }

    fn download(&mut self, from: u64, count: usize) -> Result<Vec<f32>> {
        Ok(bytemuck::cast_slice(self.queue.download(from, 4 * count)?).to_vec())
    }

    fn lists(&self) -> [u64; 4] {
        self.blueprint
            .parameters
            .lists
            .map(|list| address(&self.memory, Place::Parameters) + list.offset as u64)
    }
}

fn address(memory: &[(Place, Allocation)], place: Place) -> u64 {
    memory.iter().find(|(known, _)| *known == place).expect("a training step uses no other place").1.address
}

impl Trainer for GpuTrainer {
    fn losses(&mut self, batch: Batch<'_>) -> Result<Vec<f32>> {
        self.run(0, batch, None)
    }

    fn step(&mut self, batch: Batch<'_>, update: Option<Update>) -> Result<Vec<f32>> {
        self.run(1, batch, update)
    }

    fn state(&mut self) -> Result<TrainingState> {
        let count = self.blueprint.parameters.count;
        let [values, gradients, means, squares] = self.lists().map(|list| self.download(list, count));
        Ok(TrainingState { values: values?, gradients: gradients?, moments: [means?, squares?] })
    }

    fn restore(
        &mut self,
        TrainingState { values, gradients, moments: [means, squares] }: TrainingState,
    ) -> Result<()> {
        self.lists().into_iter().zip([values, gradients, means, squares]).try_for_each(|(to, list)| {
            assert_eq!(list.len(), self.blueprint.parameters.count, "the state is another graph's");
            self.queue.upload(to, bytemuck::cast_slice(&list))
        })
    }

    fn profile(&mut self, batch: Batch<'_>) -> Result<Vec<Task>> {
        self.upload(batch, None)?;
        let launches = [&self.blueprint.lowered.launches[..], &[Launch::new("timestamp", 32)]].concat();
        let stamps = self.card.allocate(8 * launches.len())?;
        let calls = self.calls(&launches, Some(&stamps))?;
        let plan = self.plan(calls)?;
        profile::time(&mut *self.queue, |queue| plan.start(queue, None), &launches, &stamps, PROFILED_RUNS)
    }
}

#[cfg(test)]
mod tests {
    use dacapo_models::fixtures::{Fixture, training_graph};

    use super::*;

    #[test]
    fn no_expansion_reaches_memory_and_a_gated_layer_has_one_program_for_its_gradients() {
        let graph = training_graph(&Fixture::load("qwen3"));
        let (layers, rank) = (graph.caches.len(), graph[graph.parameters[0]].rows);
        let launches = Blueprint::new(graph, &Target::named("sm_90a").unwrap(), 64).unwrap().lowered.launches;
        let with = |op| launches.iter().filter(move |launch| launch.ops.contains(&op));
        let of_rank = format!("] x {rank}");
        assert!(with("MUL_MAT").chain(with("MUL_MAT_BACK")).all(|launch| !launch.sizes.ends_with(&of_rank)));
        // The gate's gradient has the SIGMOID, and the other one the SILU.
        assert_eq!(with("SIGMOID").filter(|launch| launch.ops.contains(&"SILU")).count(), layers);
    }
}
