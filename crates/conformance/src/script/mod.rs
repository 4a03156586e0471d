//! Token sequences, and the steps in which they reach an executor.

mod placement;

use std::sync::Arc;

use self::placement::Placement;
use dacapo_graph::{Backend, Executor, Graph, Limits, Resident, Result, Task};

/// Sizes that straddle pages and the back ends' token capacities.
const UNEVEN: [usize; 10] = [5, 1, 37, 2, 16, 3, 50, 9, 1, 17];

/// The next tokens of one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub sequence: usize,
    pub tokens: usize,
    /// Logits are wanted for this many tokens at its end.
    pub outputs: usize,
}

/// Sequences that start at position 0, and the pieces of each step.
///
/// Pages and state slots are handed out as awkwardly as the rules allow: page numbers are shuffled,
/// pages behind a window are released and reused, and states are updated both in place and from one
/// slot to another.
#[derive(Clone, Debug)]
pub struct Script {
    pub sequences: Vec<Vec<u32>>,
    pub steps: Vec<Vec<Piece>>,
}

impl Script {
    pub fn whole(tokens: &[u32]) -> Self {
        Self::chunks(tokens, tokens.len())
    }

    pub fn token_by_token(tokens: &[u32]) -> Self {
        Self::chunks(tokens, 1)
    }

    pub fn chunks(tokens: &[u32], size: usize) -> Self {
        Self::new(vec![tokens.to_vec()], |_, _| size.max(1))
    }

    pub fn uneven(tokens: &[u32]) -> Self {
        Self::interleaved(vec![tokens.to_vec()])
    }

    /// Uneven pieces of all sequences in each step. Sequence `i` joins at step `i`.
    pub fn interleaved(sequences: Vec<Vec<u32>>) -> Self {
        Self::new(
            sequences,
            |step, sequence| {
                if step < sequence { 0 } else { UNEVEN[(step + 3 * sequence) % UNEVEN.len()] }
            },
        )
    }

    /// Takes up to `size(step, sequence)` tokens until none are left, and wants all their logits.
    /// The order of the sequences changes from step to step.
    pub fn new(sequences: Vec<Vec<u32>>, size: impl Fn(usize, usize) -> usize) -> Self {
        let mut left: Vec<_> = sequences.iter().map(Vec::len).collect();
        let mut steps = Vec::new();
        while left.iter().any(|&count| count > 0) {
            let (step, count) = (steps.len(), left.len());
            let pieces = (0..count).map(|turn| (turn + step) % count).map(|sequence| {
                let tokens = size(step, sequence).min(left[sequence]);
                left[sequence] -= tokens;
                Piece { sequence, tokens, outputs: tokens }
            });
            steps.push(pieces.filter(|piece| piece.tokens > 0).collect::<Vec<_>>());
        }
        steps.retain(|pieces| !pieces.is_empty());
        Self { sequences, steps }
    }

    /// Wants at most `max(step)` rows of logits from each piece of a step.
    pub fn with_outputs(mut self, max: impl Fn(usize) -> usize) -> Self {
        for (step, pieces) in self.steps.iter_mut().enumerate() {
            pieces.iter_mut().for_each(|piece| piece.outputs = piece.tokens.min(max(step)));
        }
        self
    }

    /// The sequence and position of each row that [`logits`](Self::logits) returns.
    pub fn rows(&self) -> Vec<(usize, usize)> {
        let mut ends = vec![0; self.sequences.len()];
        let rows = self.steps.iter().flatten().flat_map(|&Piece { sequence, tokens, outputs }| {
            ends[sequence] += tokens;
            (ends[sequence] - outputs..ends[sequence]).map(move |position| (sequence, position))
        });
        rows.collect()
    }

    /// What an executor needs to run this script.
    pub fn limits(&self, graph: &Graph) -> Limits {
        Placement::new(self, graph).limits
    }

    /// Loads `graph` and returns the logits of all steps, end to end.
    pub fn logits(&self, backend: &dyn Backend, graph: &Arc<Graph>) -> Result<Vec<f32>> {
        self.logits_on(backend.load(graph.clone())?, graph)
    }

    /// Like [`logits`](Self::logits), with weights that are already loaded.
    pub fn logits_on(&self, resident: Arc<dyn Resident>, graph: &Graph) -> Result<Vec<f32>> {
        self.run(&mut *resident.executor(self.limits(graph))?, graph)
    }

    /// Like [`logits`](Self::logits), on an executor with at least the script's [`limits`](Self::limits).
    pub fn run(&self, executor: &mut dyn Executor, graph: &Graph) -> Result<Vec<f32>> {
        let mut logits = Vec::new();
        Placement::new(self, graph).each_step(|step| {
            logits.extend(executor.run(step)?);
            Ok(())
        })?;
        Ok(logits)
    }

    /// Profiles the last step again, after [`run`](Self::run) has filled the executor's caches.
    pub fn profile(&self, executor: &mut dyn Executor, graph: &Graph, repeats: usize) -> Result<Vec<Task>> {
        Placement::new(self, graph).last_step(|step| executor.profile(step, repeats))
    }
}
