//! Sizes `sample.cu`, and writes what it reads.

use dacapo_graph::{Error, Graph, Limits, Result, Rows, SampleParams, Sampled};

use crate::plan::launch::{F32Rows, Launch, Place, Pointer};
use crate::plan::step_data::StepLayout;

const THREADS: usize = 256;
const MOST_SLICES: usize = 64;
/// With more, a slice would outgrow the threads' registers.
const MOST_TOKENS: usize = 32 * MOST_SLICES * THREADS;
const DRAW_WORDS: usize = 7;
const ADJUSTMENT_WORDS: usize = 4;

/// The sampler of one executor.
#[derive(Clone, Copy)]
pub struct Draws {
    vocabulary: usize,
    width: usize,
    most_rows: usize,
}

impl Draws {
    pub fn new(graph: &Graph, limits: &Limits) -> Self {
        let most_rows =
            if graph.vocabulary() <= MOST_TOKENS { limits.sequences.min(limits.outputs) } else { 0 };
        Self { vocabulary: graph.vocabulary(), width: graph.output_width(), most_rows }
    }

    pub fn most_rows(&self) -> usize {
        self.most_rows
    }

    fn slices(&self) -> usize {
        self.vocabulary.div_ceil(4 * THREADS).min(MOST_SLICES)
    }

    /// What [`encode`](Self::encode) can add to a step.
    pub fn most_step_bytes(&self) -> usize {
        4 * self.most_rows * (DRAW_WORDS + ADJUSTMENT_WORDS * SampleParams::MAX_ADJUSTMENTS)
    }

    /// Of [`Place::Draws`], which holds the drawn tokens and then each slice's candidates.
    pub fn bytes(&self) -> usize {
        8 * self.most_rows * (1 + self.slices() * SampleParams::MAX_CANDIDATES)
    }

    /// Appends the draws to a step's words, and returns where they start.
    pub fn encode(&self, draws: &[SampleParams], words: &mut Vec<u32>) -> Result<Pointer> {
        let fits = |draw: &SampleParams| {
            (1..=SampleParams::MAX_CANDIDATES).contains(&draw.top_k)
                && draw.adjustments.len() <= SampleParams::MAX_ADJUSTMENTS
        };
        if draws.len() > self.most_rows || !draws.iter().all(fits) {
            return Err(Error::Step("its draws are past their limits".into()));
        }
        let (start, mut adjustments) = (Place::Step.at(4 * words.len()), 0);
        for draw in draws {
            words.extend([adjustments, draw.adjustments.len(), draw.top_k].map(|count| count as u32));
            words.extend([draw.top_p, draw.min_p, draw.inverse_temperature, draw.uniform].map(f32::to_bits));
            adjustments += draw.adjustments.len();
        }
        for change in draws.iter().flat_map(|draw| &draw.adjustments) {
            words.push(change.token);
            words.extend([change.bias, change.penalty, change.deduction].map(f32::to_bits));
        }
        Ok(start)
    }

    /// The first row's token also becomes the first token of the step that is laid out as `next`.
    pub fn launch(&self, rows: usize, draws: Pointer, next: StepLayout) -> Launch {
        let slices = self.slices();
        let most_each =
            self.vocabulary.max(slices * SampleParams::MAX_CANDIDATES * slices).div_ceil(slices * THREADS);
        Launch::new("sample", THREADS)
            .constant("VOCABULARY", self.vocabulary)
            .constant("SLICES", slices)
            .constant("MAX_CANDIDATES", SampleParams::MAX_CANDIDATES)
            .grid([slices, rows, 1])
            .shared(8 * (THREADS + SampleParams::MAX_CANDIDATES * (1 + most_each)) + 32)
            .argument("logits", Some(F32Rows { first: Place::Logits.at(0), stride: self.width }))
            .pointer("const u32* params", draws)
            .pointer("u32* tokens", Place::Draws.at(0))
            .pointer("u64* candidates", Place::Draws.at(8 * self.most_rows))
            .pointer("u32* flags", Place::Flags.at(0))
            .pointer("RowInfo* next_tokens", next.rows(Rows::Tokens))
            .pointer("RowInfo* next_outputs", next.rows(Rows::Outputs))
            .sizes(self.vocabulary.to_string())
    }
}

pub fn decode(word: u32) -> Sampled {
    match !word {
        0 => Sampled::NotANumber,
        1 => Sampled::Nothing,
        _ => Sampled::Token(word),
    }
}
