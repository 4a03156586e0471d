//! Runs the row-wise operations that a launch depends on: in that launch's prologue, which each of its blocks
//! repeats, or else in a launch of their own.

use std::collections::BTreeSet;

use dacapo_graph::{NodeId, Op, Rows};

use super::context::Lowering;
use super::requirement::{Requirement, is_view};
use super::row_program::{self, Blocks, Built};
use crate::plan::argument::{Element, F32Rows};
use crate::plan::launch::{BoundRowProgram, Launch};
use crate::select::rowwise;

impl Lowering<'_> {
    /// Meets the requirements with a launch of their own, unless they are met already.
    pub fn materialize(&mut self, rows: Rows, requirements: Vec<Requirement>) {
        let (requirements, nodes) = self.unmet(rows, requirements);
        let touched = nodes.iter().copied().chain(requirements.iter().map(|requirement| requirement.node()));
        let Some(width) = touched.map(|id| self.graph[id].shape.width()).max() else { return };
        let selected = rowwise::select(width, self.bucket.rows(rows), self.target);
        let blocks = Blocks { threads: selected.block.threads, rows: Some(self.bucket.rows(rows)) };
        let built = row_program::build(self, &requirements, &nodes, blocks);
        let launch = Launch::new(selected)
            .reads("rows", Element::RowInfo, self.step.rows(rows))
            .row_program(self.commit(built, &nodes, rows))
            .sizes(width.to_string());
        self.launches.push(launch);
    }

    /// A node's rows, however they are aligned.
    pub fn in_memory(&mut self, id: NodeId) -> F32Rows {
        if self.rows_of(id).is_none() {
            self.materialize(Rows::Tokens, vec![Requirement::F32Rows(id)]);
        }
        self.rows_of(id).expect("they have just been materialized")
    }

    /// Meets the requirements in the prologue of a kernel with `threads`, if that is cheap and takes at most
    /// `room` bytes of shared memory. The caller must launch what this returns.
    pub fn prologue(
        &mut self,
        rows: Rows,
        requirements: Vec<Requirement>,
        threads: usize,
        room: usize,
    ) -> Option<BoundRowProgram> {
        let (requirements, nodes) = self.unmet(rows, requirements);
        if requirements.is_empty() {
            return None;
        }
        let built = row_program::build(self, &requirements, &nodes, Blocks { threads, rows: None });
        let is_cheap = built.reads <= rowwise::MAX_PROLOGUE_READS && 4 * built.scratch_floats <= room;
        is_cheap.then(|| self.commit(built, &nodes, rows))
    }

    /// The requirements that are still open, and the nodes that a program over `rows` has to compute for them.
    /// A program over outputs cannot compute for other tokens, so that part is materialized here.
    fn unmet(
        &mut self,
        rows: Rows,
        mut requirements: Vec<Requirement>,
    ) -> (Vec<Requirement>, BTreeSet<NodeId>) {
        let graph = self.graph;
        requirements.retain(|requirement| match *requirement {
            Requirement::F32Rows(node) if node == graph.logits() => !self.stored.contains_key(&node),
            Requirement::F32Rows(node) => !self.rows_of(node).is_some_and(|rows| rows.is_aligned()),
            Requirement::Contiguous(node) => {
                self.rows_of(node).is_none_or(|rows| rows.stride != graph[node].shape.width())
            }
            Requirement::Append(node) if graph[node].inputs.is_empty() => false,
            Requirement::Append(node) | Requirement::Computed(node) => !self.done[node.0],
            Requirement::Route(_) | Requirement::Operand { .. } => true,
        });
        let is_for_all_tokens = |requirement: &mut Requirement| {
            rows == Rows::Outputs && matches!(requirement, Requirement::Append(_))
        };
        let mut for_all_tokens: Vec<_> = requirements.extract_if(.., is_for_all_tokens).collect();
        let mut nodes = BTreeSet::new();
        let mut open: Vec<_> = requirements.iter().map(|requirement| requirement.node()).collect();
        while let Some(id) = open.pop() {
            if self.rows_of(id).is_some() || !nodes.insert(id) {
                continue;
            }
            match (&graph[id].op, &graph[id].inputs[..]) {
                (Op::SelectOutputs, &[input]) => {
                    for_all_tokens
                        .extend(self.rows_of(input).is_none().then_some(Requirement::F32Rows(input)));
                }
                (_, inputs) => open.extend(inputs),
            }
        }
        if !for_all_tokens.is_empty() {
            self.materialize(Rows::Tokens, for_all_tokens);
        }
        (requirements, nodes)
    }

    /// Records that the program will run.
    fn commit(&mut self, built: Built, nodes: &BTreeSet<NodeId>, rows: Rows) -> BoundRowProgram {
        let computed = nodes.iter().filter(|&&id| !is_view(&self.graph[id].op));
        computed.for_each(|id| self.done[id.0] = true);
        self.stored.extend(built.stores);
        BoundRowProgram {
            program: built.program,
            arguments: built.arguments,
            scratch_bytes: 4 * built.scratch_floats,
            ops: nodes.iter().map(|&id| self.graph[id].op.name()).collect(),
            bytes: self.bucket.rows(rows) * built.row_bytes,
        }
    }
}
