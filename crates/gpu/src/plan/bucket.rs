use dacapo_graph::{Limits, Rows, Step, capacities, capacity};

/// All that a plan depends on. It runs any step that fits its capacities.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub tokens: usize,
    pub outputs: usize,
    /// Every span has one token.
    pub decode: bool,
}

impl Bucket {
    pub fn of(step: Step<'_>, limits: &Limits) -> Self {
        Self {
            tokens: capacity(step.tokens()).min(limits.tokens),
            outputs: capacity(step.outputs()).min(limits.outputs),
            decode: step.spans.len() == step.tokens(),
        }
    }

    /// The prompt and decode buckets that need the most memory.
    pub fn largest(limits: &Limits) -> [Self; 2] {
        [(limits.tokens, false), (limits.sequences, true)].map(|(count, decode)| {
            let tokens = capacity(count).min(limits.tokens);
            Self { tokens, outputs: tokens.min(limits.outputs), decode }
        })
    }

    /// Each capacity once as a prompt with one output, and once as a batch of decoding sequences.
    pub fn usual(limits: &Limits) -> Vec<Self> {
        let capacities: Vec<_> = capacities(limits.tokens).collect();
        let prompts = capacities.iter().filter(|&&tokens| tokens > 1).map(|&tokens| Self {
            tokens,
            outputs: 1,
            decode: false,
        });
        let batches = capacities.iter().filter(|&&tokens| tokens <= capacity(limits.sequences));
        prompts
            .chain(batches.map(|&tokens| Self { tokens, outputs: tokens.min(limits.outputs), decode: true }))
            .collect()
    }

    pub fn rows(self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens,
            Rows::Outputs => self.outputs,
        }
    }

    pub fn spans(self, limits: &Limits) -> usize {
        self.tokens.min(limits.sequences)
    }
}
