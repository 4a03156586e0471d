//! The values that a step's spans bring for their tokens.
//!
//! Each input has a table of rows, of which the first is zeros, and each token has an index into each table. So a
//! step uploads only the rows that it has, and a row that many tokens share only once.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use dacapo_graph::{Graph, InputId, InputRows, Limits, Mask, Span, Step};

use crate::plan::argument::F32Rows;
use crate::plan::region::{Pointer, Region};

/// Kernels read a table 16 bytes at a time.
const ALIGNMENT: usize = 16;

/// An offset, and the words that belong there.
pub type Upload<'a> = (usize, Cow<'a, [u32]>);

pub struct InputLayout {
    /// The rows of each table.
    pub rows: usize,
    /// Each table's offset and width. The indices come before them.
    tables: Vec<(usize, usize)>,
    /// The offset of a number for each span, if any attention's mask is [by span](Mask::BySpan).
    horizons: Option<usize>,
    pub bytes: usize,
}

impl InputLayout {
    pub fn new(graph: &Graph, limits: &Limits) -> Self {
        let (rows, mut bytes) = (limits.tokens + 1, 4 * limits.tokens * graph.inputs.len());
        let tables = graph.inputs.iter().map(|input| {
            let start = bytes.next_multiple_of(ALIGNMENT);
            bytes = start + 4 * rows * input.width;
            (start, input.width)
        });
        let tables = tables.collect();
        let horizons = graph.all_nodes().any(|node| node.op.extras().mask == Mask::BySpan).then_some(bytes);
        Self { rows, tables, horizons, bytes: bytes + horizons.map_or(0, |_| 4 * limits.sequences) }
    }

    /// For each span, its last position if it is bidirectional, or else -1.
    pub fn horizons(&self) -> Pointer {
        Region::Inputs.at(self.horizons.expect("a mask is by span"))
    }

    pub fn table(&self, input: InputId) -> Pointer {
        Region::Inputs.at(self.tables[input.0].0)
    }

    /// Each token's index into that table.
    pub fn indices(&self, input: InputId) -> F32Rows {
        F32Rows { first: Region::Inputs.at(4 * input.0), stride: self.tables.len() }
    }

    /// What must be uploaded once, and where to.
    pub fn zeros(&self) -> Vec<Upload<'static>> {
        self.tables.iter().map(|&(start, width)| (start, vec![0; width].into())).collect()
    }

    /// The same for each step. The device fills the table of an input that is `copied`, with a row for each token.
    pub fn encode<'a>(&self, step: Step<'a>, copied: Option<InputId>) -> Vec<Upload<'a>> {
        let (mut uploads, mut indices) = (Vec::new(), vec![0; step.tokens() * self.tables.len()]);
        for (input, &(start, width)) in self.tables.iter().enumerate() {
            // Each is some consecutive rows of one span's values.
            let (mut runs, mut rows) = (Vec::<(&InputRows, Range<usize>)>::new(), 0);
            let tokens =
                step.spans.iter().flat_map(|span| (span.position..span.end()).map(move |at| (span, at)));
            for (token, (span, position)) in tokens.enumerate() {
                if copied == Some(InputId(input)) {
                    indices[token * self.tables.len() + input] = (token as f32 + 1.0).to_bits();
                    continue;
                }
                let Some(source) = span.input(InputId(input), position) else { continue };
                let row = source.row_range(position, width);
                let last = runs.last_mut().filter(|(last, _)| Arc::ptr_eq(&last.values, &source.values));
                rows += usize::from(last.as_ref().is_none_or(|(_, run)| run.end != row.end));
                match last {
                    Some((_, run)) if run.end == row.start || run.end == row.end => run.end = row.end,
                    _ => runs.push((source, row)),
                }
                indices[token * self.tables.len() + input] = (rows as f32).to_bits();
            }
            let runs = runs.into_iter().map(|(source, run)| bytemuck::cast_slice(&source.values[run]));
            // An image's megabytes are one run, and are not copied here.
            let table = match Vec::from_iter(runs)[..] {
                [run] => Cow::Borrowed(run),
                ref runs => runs.concat().into(),
            };
            uploads.push((start + 4 * width, table));
        }
        uploads.push((0, indices.into()));
        let horizon = |span: &Span<'_>| if span.bidirectional { span.end() as u32 - 1 } else { u32::MAX };
        uploads.extend(self.horizons.map(|start| (start, step.spans.iter().map(horizon).collect())));
        uploads.retain(|(_, values)| !values.is_empty());
        uploads
    }
}
