//! The launch that samples tokens on the device, and the data that it reads and writes.

use dacapo_graph::{Error, Graph, Limits, Result, Rows, SampleParams, Sampled};

use super::argument::{Element, F32Rows};
use super::launch::Launch;
use super::layout::StepLayout;
use super::region::{Pointer, Region};
use crate::select::sampling;

/// The sizes of the kernel's structures.
const PARAMS_WORDS: usize = 7;
const ADJUSTMENT_WORDS: usize = 4;

#[derive(Clone, Copy)]
pub struct Sampler {
    vocabulary: usize,
    width: usize,
    max_rows: usize,
}

impl Sampler {
    pub fn new(graph: &Graph, limits: &Limits) -> Self {
        let vocabulary = graph.vocabulary();
        let max_rows =
            if vocabulary <= sampling::MAX_VOCABULARY { limits.sequences.min(limits.outputs) } else { 0 };
        Self { vocabulary, width: graph.output_width(), max_rows }
    }

    pub fn max_rows(&self) -> usize {
        self.max_rows
    }

    /// The most that [`encode`](Self::encode) adds to a step.
    pub fn max_step_bytes(&self) -> usize {
        4 * self.max_rows * (PARAMS_WORDS + ADJUSTMENT_WORDS * SampleParams::MAX_ADJUSTMENTS)
    }

    /// The size of [`Region::Samples`], which holds the sampled tokens and then each slice's candidates.
    pub fn bytes(&self) -> usize {
        8 * self.max_rows * (1 + sampling::slices(self.vocabulary) * SampleParams::MAX_CANDIDATES)
    }

    /// Appends each row's parameters to a step's words, and returns where they start.
    pub fn encode(&self, rows: &[SampleParams], words: &mut Vec<u32>) -> Result<Pointer> {
        if rows.len() > self.max_rows || !rows.iter().all(SampleParams::fits_device) {
            return Err(Error::Step("its sampling parameters are past their limits".into()));
        }
        let (start, mut adjustments) = (Region::Step.at(4 * words.len()), 0);
        for row in rows {
            words.extend([adjustments, row.adjustments.len(), row.top_k].map(|count| count as u32));
            words.extend([row.top_p, row.min_p, row.inverse_temperature, row.uniform].map(f32::to_bits));
            adjustments += row.adjustments.len();
        }
        for adjustment in rows.iter().flat_map(|row| &row.adjustments) {
            words.push(adjustment.token);
            words.extend([adjustment.bias, adjustment.penalty, adjustment.deduction].map(f32::to_bits));
        }
        Ok(start)
    }

    /// The first row's token also becomes the first token of the step that is laid out as `next`.
    pub fn launch(&self, rows: usize, params: Pointer, next: StepLayout) -> Launch {
        Launch::new(sampling::select(self.vocabulary, rows))
            .argument("logits", Some(F32Rows { first: Region::Logits.at(0), stride: self.width }))
            .reads("params", Element::U32, params)
            .writes("tokens", Element::U32, Region::Samples.at(0))
            .writes("candidates", Element::U64, Region::Samples.at(8 * self.max_rows))
            .writes("flags", Element::U32, Region::Flags.at(0))
            .writes("next_tokens", Element::RowInfo, next.rows(Rows::Tokens))
            .writes("next_outputs", Element::RowInfo, next.rows(Rows::Outputs))
            .sizes(self.vocabulary.to_string())
    }

    /// Reads one row's result. The kernel reports failures with the two largest numbers.
    pub fn decode(word: u32) -> Sampled {
        match !word {
            0 => Sampled::NotANumber,
            1 => Sampled::Nothing,
            _ => Sampled::Token(word),
        }
    }
}
