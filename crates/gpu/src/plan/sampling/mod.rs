//! The launches that read rows of logits out on the device, and the data that they read and write.
//!
//! Each readout becomes a job that samples, one that scores, or both. A launch has only the jobs that need it, so
//! one row's settings cost the others nothing.

mod forward;
mod jobs;
mod results;

use dacapo_graph::{Error, Graph, Limits, Readout, Result, SampleParams};

pub use self::forward::{MAX_ROUTE_BYTES, forward_tokens};
use self::jobs::{Job, JobGroup};
pub use self::results::Results;
use super::argument::{Element, F32Rows};
use super::launch::Launch;
use super::region::{Cursor, Pointer, Region};
use crate::select::config::SamplingKernel;
use crate::select::sampling;

/// The most jobs in a launch. Each has a workspace of up to 81 KiB.
const MAX_JOBS: usize = 256;
/// The parameters' buffer holds this many adjustments for each job. More make for further groups of jobs.
const USUAL_ADJUSTMENTS: usize = 512;
/// One for each digit of the radix select.
const CUT_PASSES: usize = 3;

/// The sizes of a model's logits, and the layout of [`Region::Samples`].
#[derive(Clone, Copy)]
pub struct Sampler {
    vocabulary: usize,
    columns: usize,
    /// From one row of logits to the next.
    stride: usize,
    max_jobs: usize,
    params: Pointer,
    params_words: usize,
    workspaces: Pointer,
    bytes: usize,
}

/// Words to upload to [`Sampler::params`], and the launches that read them.
pub struct Pass {
    pub words: Vec<u32>,
    pub launches: Vec<Launch>,
}

impl Sampler {
    /// Where the results are. A token for each row comes first.
    pub const RESULTS: Pointer = Pointer { region: Region::Samples, offset: 0 };

    /// `None` if a row of logits is too long for the kernels.
    pub fn new(graph: &Graph, limits: &Limits) -> Option<Self> {
        let (vocabulary, columns) = (graph.vocabulary(), graph.logit_count());
        let stride = graph.output_width();
        let max_jobs = (2 * limits.outputs).min(MAX_JOBS);
        let job_words = |adjustments| Job::max_words(columns, adjustments);
        let params_words = job_words(vocabulary) + max_jobs * job_words(USUAL_ADJUSTMENTS);
        let mut cursor = Cursor::new(Region::Samples);
        cursor.take(Results::max_bytes(limits.outputs));
        let params = cursor.take(4 * params_words);
        let workspaces = cursor.take(max_jobs * sampling::workspace_bytes(columns));
        let sampler = Self {
            vocabulary,
            columns,
            stride,
            max_jobs,
            params,
            params_words,
            workspaces,
            bytes: cursor.bytes,
        };
        (columns <= sampling::MAX_COLUMNS).then_some(sampler)
    }

    /// The size of [`Region::Samples`].
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn params(&self) -> Pointer {
        self.params
    }

    /// The passes that compute a readout for each row of logits, and where their results will be.
    pub fn plan(&self, readouts: &[Readout]) -> Result<(Vec<Pass>, Results)> {
        readouts.iter().try_for_each(|readout| self.validate(readout))?;
        let results = Results::new(readouts, self.stride);
        let (mut passes, mut group) = (Vec::new(), JobGroup::default());
        for (row, readout) in readouts.iter().enumerate() {
            let sample = readout.sample.as_ref().map(|params| Job::Sample {
                row,
                params,
                vocabulary: self.vocabulary,
            });
            let score = results.scored_at(row).map(|(score, at)| Job::Score { row, score, at });
            for job in sample.into_iter().chain(score) {
                if group.len() == self.max_jobs || group.words() + job.words(self.columns) > self.params_words
                {
                    passes.push(self.pass(std::mem::take(&mut group)));
                }
                group.push(job, self.columns);
            }
        }
        passes.extend((group.len() > 0).then(|| self.pass(group)));
        Ok((passes, results))
    }

    /// Refuses what would make a kernel leave its buffers.
    fn validate(&self, Readout { sample, score, .. }: &Readout) -> Result<()> {
        let is_ordered = |params: &SampleParams| params.adjustments.is_sorted_by(|a, b| a.token < b.token);
        let has_token = score.is_none_or(|score| match score.token {
            Some(token) => (token as usize) < self.columns,
            None => sample.is_some(),
        });
        if !has_token || !sample.iter().all(is_ordered) {
            return Err(Error::Step("a readout lacks its token, or its adjustments are out of order".into()));
        }
        Ok(())
    }

    fn pass(&self, group: JobGroup) -> Pass {
        let (words, lists) = group.finish();
        let launch = |kernel, list: &std::ops::Range<usize>| {
            Launch::new(sampling::select(kernel, self.columns, list.len()))
                .argument("logits", Some(F32Rows { first: Region::Logits.at(0), stride: self.stride }))
                .reads("params", Element::U32, self.params)
                .reads("jobs", Element::U32, self.params.plus(4 * list.start))
                .writes("workspaces", Element::U64, self.workspaces)
                .writes("results", Element::U32, Self::RESULTS)
                .writes("flags", Element::U32, Region::Flags.at(0))
                .sizes(self.columns.to_string())
        };
        let mut launches = vec![launch(SamplingKernel::Sample, &lists.all)];
        for (is_top_p, list) in [&lists.top_k, &lists.top_p].into_iter().enumerate() {
            let cut = |pass| {
                launch(SamplingKernel::Cut, list).argument("is_top_p", is_top_p).argument("pass", pass)
            };
            launches.extend((0..CUT_PASSES).filter(|_| !list.is_empty()).map(cut));
        }
        for (kernel, list) in
            [(SamplingKernel::Draw, &lists.unranked), (SamplingKernel::Score, &lists.scored)]
        {
            launches.extend((!list.is_empty()).then(|| launch(kernel, list)));
        }
        Pass { words, launches }
    }
}
