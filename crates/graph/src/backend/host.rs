//! The host's side of a split: each part is a small model of its own.

use std::sync::Arc;

use super::Backend;
use super::executor::{Executor, Resident};
use crate::error::Result;
use crate::ir::Rows;
use crate::passes::Split;
use crate::step::{Limits, Span, StateSlots, Step};

/// Each part keeps memory for this many rows. Longer steps take theirs anew for each part, which costs
/// little beside their products, or there would be room for a micro-batch in every layer.
const KEPT_ROWS: usize = 32;

/// The weights of all parts.
#[derive(Clone)]
pub struct Host(Vec<(Arc<dyn Resident>, Rows)>);

impl Host {
    pub fn load(backend: &dyn Backend, split: &Split) -> Result<Self> {
        let parts = split.parts.iter().map(|part| Ok((backend.load(part.graph.clone())?, part.rows)));
        parts.collect::<Result<_>>().map(Self)
    }

    pub fn executor(&self, limits: &Limits) -> Result<HostExecutor> {
        let kept =
            self.0.iter().map(|(part, _)| start(part, limits.tokens.min(KEPT_ROWS), limits.deterministic));
        Ok(HostExecutor {
            kept: kept.collect::<Result<_>>()?,
            host: self.clone(),
            long: None,
            tokens: Vec::with_capacity(limits.tokens),
            deterministic: limits.deterministic,
        })
    }
}

fn start(part: &Arc<dyn Resident>, rows: usize, deterministic: bool) -> Result<Box<dyn Executor>> {
    part.clone().executor(Limits {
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
    /// That of the latest long hand-over.
    long: Option<Box<dyn Executor>>,
    tokens: Vec<u32>,
    deterministic: bool,
}

impl HostExecutor {
    /// The result of an [`Op::Handover`](crate::Op::Handover) in `step`. Rows lie end to end, in and out.
    pub fn run(&mut self, part: usize, step: Step<'_>, input: &[f32]) -> Result<&[f32]> {
        let (resident, rows) = &self.host.0[part];
        self.tokens.clear();
        for span in step.spans {
            let skipped = if *rows == Rows::Outputs { span.tokens.len() - span.outputs } else { 0 };
            self.tokens.extend(&span.tokens[skipped..]);
        }
        let executor = match self.tokens.len() {
            0 => return Ok(&[]),
            1..=KEPT_ROWS => &mut self.kept[part],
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
