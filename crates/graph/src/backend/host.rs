//! The host's side of a split: each subgraph is a small model of its own.

use std::sync::Arc;

use super::Backend;
use super::executor::{Executor, Resident};
use crate::error::Result;
use crate::ir::Rows;
use crate::passes::Split;
use crate::step::{Limits, Span, StateSlots, Step};

/// Each subgraph keeps memory for this many rows. A longer step allocates memory for one subgraph at a time,
/// which is cheap next to its GEMMs and avoids reserving a whole micro-batch for every layer.
const KEPT_ROWS: usize = 32;

/// The weights of all subgraphs.
#[derive(Clone)]
pub struct Host(Vec<(Arc<dyn Resident>, Rows)>);

impl Host {
    pub fn load(backend: &dyn Backend, split: &Split) -> Result<Self> {
        let subgraphs =
            split.subgraphs.iter().map(|subgraph| Ok((backend.load(subgraph.graph.clone())?, subgraph.rows)));
        subgraphs.collect::<Result<_>>().map(Self)
    }

    pub fn executor(&self, limits: &Limits) -> Result<HostExecutor> {
        let kept = self
            .0
            .iter()
            .map(|(subgraph, _)| start(subgraph, limits.tokens.min(KEPT_ROWS), limits.deterministic));
        Ok(HostExecutor {
            kept: kept.collect::<Result<_>>()?,
            host: self.clone(),
            long: None,
            tokens: Vec::with_capacity(limits.tokens),
            deterministic: limits.deterministic,
        })
    }
}

fn start(subgraph: &Arc<dyn Resident>, rows: usize, deterministic: bool) -> Result<Box<dyn Executor>> {
    subgraph.clone().executor(Limits {
        tokens: rows,
        sequences: 1,
        outputs: rows,
        context: rows,
        pages: Vec::new(),
        state_slots: 0,
        deterministic,
    })
}

pub struct HostExecutor {
    host: Host,
    kept: Vec<Box<dyn Executor>>,
    /// The executor of the latest step that had more than `KEPT_ROWS` rows.
    long: Option<Box<dyn Executor>>,
    tokens: Vec<u32>,
    deterministic: bool,
}

impl HostExecutor {
    /// The result of an [`Op::HostOffload`](crate::Op::HostOffload) in `step`. Rows lie end to end, in and out.
    pub fn run(&mut self, subgraph: usize, step: Step<'_>, input: &[f32]) -> Result<&[f32]> {
        let (resident, rows) = &self.host.0[subgraph];
        self.tokens.clear();
        for span in step.spans {
            let skipped = if *rows == Rows::Outputs { span.tokens.len() - span.outputs } else { 0 };
            self.tokens.extend(&span.tokens[skipped..]);
        }
        let executor = match self.tokens.len() {
            0 => return Ok(&[]),
            1..=KEPT_ROWS => &mut self.kept[subgraph],
            count => {
                self.long = None;
                self.long.insert(start(resident, count, self.deterministic)?)
            }
        };
        let (tokens, state) = (&self.tokens, StateSlots::default());
        let span = Span { tokens, position: 0, outputs: tokens.len(), pages: &[], state };
        executor.run_on(Step { spans: &[span] }, input)
    }
}
