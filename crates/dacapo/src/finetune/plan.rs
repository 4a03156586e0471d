//! What a run would do.

use dacapo_graph::{Example, NO_TARGET};

use super::data::Samples;
use super::memory::FittedStep;
use super::options::FinetuneOptions;
use super::schedule::Schedule;
use crate::model::Tokenizer;

/// What [`Model::finetune`](crate::Model::finetune) would do with some data.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FinetunePlan {
    /// The first example as the model reads it: a sequence of stretches of text, each with whether it is learned.
    /// A preference pair has two sequences, the chosen one first.
    pub first_example: Vec<Vec<(String, bool)>>,
    /// The examples that are trained on. Each piece of a long text counts.
    pub examples: usize,
    /// The examples that give the held-out loss.
    pub held_out: usize,
    /// The tokens that an epoch reads.
    pub tokens: usize,
    /// The tokens that an epoch learns.
    pub learned_tokens: usize,
    /// The tokens in a batch.
    pub context: usize,
    /// The steps of the whole run.
    pub steps: usize,
    /// The device's memory that the run takes. On the CPU, that is beside the mapped file.
    pub bytes: u64,
    /// How many layers a step runs once more, as there is no room for their activations. One may count twice.
    pub recomputed_layers: usize,
    /// What a user should be told about the data and the device, a line each.
    pub notes: Vec<String>,
}

impl FinetunePlan {
    pub(super) fn new(
        samples: Samples,
        tokenizer: &Tokenizer,
        options: &FinetuneOptions,
        &FittedStep { bytes, recomputed: recomputed_layers, .. }: &FittedStep,
    ) -> Self {
        let Samples { groups, held_out, context, notes, .. } = samples;
        let first_example = groups[0][0].examples().iter().map(|it| stretches(it, tokenizer)).collect();
        let mut schedule = Schedule::new(groups, held_out, context, options);
        let (mut tokens, mut learned_tokens) = (0, 0);
        for example in (0..schedule.steps_per_epoch())
            .flat_map(|step| schedule.batches(step))
            .flat_map(|(_, batch)| batch)
        {
            tokens += example.tokens.len();
            learned_tokens += example.target_count();
        }
        let ([examples, held_out], steps) = (schedule.group_counts, schedule.steps());
        Self {
            first_example,
            examples,
            held_out,
            tokens,
            learned_tokens,
            context,
            steps,
            bytes,
            recomputed_layers,
            notes,
        }
    }
}

fn stretches(example: &Example, tokenizer: &Tokenizer) -> Vec<(String, bool)> {
    let last = example.targets.last().filter(|&&target| target != NO_TARGET);
    let learned = [false].into_iter().chain(example.targets.iter().map(|&target| target != NO_TARGET));
    let tokens: Vec<(u32, bool)> = example.tokens.iter().chain(last).copied().zip(learned).collect();
    let stretch = |run: &[(u32, bool)]| {
        (tokenizer.decode(&Vec::from_iter(run.iter().map(|&(token, _)| token))), run[0].1)
    };
    tokens.chunk_by(|one, next| one.1 == next.1).map(stretch).collect()
}
