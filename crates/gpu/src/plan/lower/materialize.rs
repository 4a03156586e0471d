//! Runs the row-local operations that a launch needs first: as that launch's prologue, which each
//! of its blocks repeats, or else as a launch of their own.

use std::collections::BTreeSet;

use dacapo_graph::{NodeId, Op, Rows, Shape, Training};

use super::Lowering;
use super::row_program::RowProgram;
use crate::plan::launch::{Launch, Operand};

/// The most values that each block of a launch may read for its prologue.
const PROLOGUE_READS: usize = 16 << 10;

/// What a launch wants to find when it starts.
#[derive(Clone, Copy)]
pub enum Requirement {
    /// The node's f32 rows, aligned.
    F32Rows(NodeId),
    /// The node's cache entries.
    Append(NodeId),
    /// The node's rows, read as `shape`, in an operand: `to`, or the one in the block's shared memory.
    Operand { node: NodeId, shape: Shape, scaled: bool, to: Option<Operand> },
}

impl Requirement {
    pub fn node(self) -> NodeId {
        let (Self::F32Rows(node) | Self::Append(node) | Self::Operand { node, .. }) = self;
        node
    }
}

/// Views only give other indices to their inputs' values, so each program that wants one derives it anew.
pub fn is_view(op: &Op) -> bool {
    matches!(op, Op::Constant(_) | Op::SelectOutputs | Op::Reshape | Op::Slice { .. } | Op::Concat)
}

impl Lowering<'_> {
    /// Meets the needs with a launch of their own, unless they are met already.
    pub(super) fn materialize(&mut self, rows: Rows, needs: Vec<Requirement>) {
        let (needs, nodes) = self.unmet(rows, needs);
        let Some(widest) = nodes
            .iter()
            .chain(needs.iter().map(|need| need.node()).collect::<Vec<_>>().iter())
            .map(|&id| self.graph[id].shape.width())
            .max()
        else {
            return;
        };
        // Two quads a thread keep both a single row's latency and a full bucket's occupancy good.
        let threads =
            widest.div_ceil(8).next_power_of_two().clamp(32, if widest > 1 << 14 { 1024 } else { 512 });
        let program = RowProgram::write(self, &needs, &nodes, threads);
        let launch = self
            .launch("rowwise", threads, rows)
            .grid([self.bucket.rows(rows), 1, 1])
            .sizes(widest.to_string());
        let launch = self.adopt(launch, program, &nodes, rows);
        self.launches.push(launch);
    }

    /// Meets the needs in `host`'s prologue, if that is cheap and takes at most `room` bytes of
    /// shared memory. Returns the host with its prologue, and the bytes taken.
    pub(super) fn prologue(
        &mut self,
        host: &Launch,
        rows: Rows,
        needs: Vec<Requirement>,
        room: usize,
    ) -> Option<(Launch, usize)> {
        let (needs, nodes) = self.unmet(rows, needs);
        if needs.is_empty() {
            return None;
        }
        let program = RowProgram::write(self, &needs, &nodes, host.kernel.threads);
        let scratch = 4 * program.scratch_floats;
        (program.reads <= PROLOGUE_READS && scratch <= room)
            .then(|| (self.adopt(host.clone(), program, &nodes, rows), scratch))
    }

    /// The needs that are still open, and the nodes that a program for `rows` has to compute for
    /// them. Whatever output rows want from all tokens' rows is supplied right here.
    fn unmet(&mut self, rows: Rows, mut needs: Vec<Requirement>) -> (Vec<Requirement>, BTreeSet<NodeId>) {
        let graph = self.graph;
        needs.retain(|need| match *need {
            Requirement::F32Rows(node) if node == graph.logits() => !self.stored.contains_key(&node),
            Requirement::F32Rows(node) => !self.values(node).is_some_and(|values| values.is_aligned()),
            Requirement::Append(node) => !self.done[node.0],
            Requirement::Operand { .. } => true,
        });
        let mut earlier: Vec<_> = needs
            .extract_if(.., |need| rows == Rows::Outputs && matches!(need, Requirement::Append(_)))
            .collect();
        let mut nodes = BTreeSet::new();
        let mut open: Vec<_> = needs.iter().map(|need| need.node()).collect();
        while let Some(id) = open.pop() {
            if self.values(id).is_some() || !nodes.insert(id) {
                continue;
            }
            match (&graph[id].op, &graph[id].inputs[..]) {
                (Op::SelectOutputs, &[input]) => {
                    earlier.extend(self.values(input).is_none().then_some(Requirement::F32Rows(input)))
                }
                (_, inputs) => open.extend(inputs),
            }
        }
        if !earlier.is_empty() {
            self.materialize(Rows::Tokens, earlier);
        }
        (needs, nodes)
    }

    fn adopt(&mut self, launch: Launch, program: RowProgram, nodes: &BTreeSet<NodeId>, rows: Rows) -> Launch {
        let computed = nodes.iter().copied().filter(|&id| !is_view(&self.graph[id].op));
        computed.for_each(|id| self.done[id.0] = true);
        self.stored.extend(program.stores);
        let ops = nodes.iter().map(|&id| self.graph[id].op.name());
        let mut launch = launch.arguments(program.arguments).shared(4 * program.scratch_floats);
        launch.kernel.row_program = program.text;
        launch.covers(ops, self.bucket.rows(rows) * program.row_bytes)
    }

    /// Whether anything but `program` and the launch in the making will read a node.
    pub(super) fn is_read_later(&self, node: NodeId, program: &BTreeSet<NodeId>) -> bool {
        self.fused.users[node.0].iter().any(|&user| {
            if is_view(&self.graph[user].op) {
                (user == self.graph.logits() && !program.contains(&user)) || self.is_read_later(user, program)
            } else {
                !self.done[user.0] && !program.contains(&user) && !self.reads_operand(user, node)
            }
        })
    }

    /// Whether `user` can take `node` from the operand that a product or attention had.
    fn reads_operand(&self, user: NodeId, node: NodeId) -> bool {
        match self.graph[user].op {
            Op::Training(Training::OutProd(_)) => true,
            Op::Training(Training::Transposed(_)) => self.operands.contains_key(&node),
            Op::Training(Training::AttentionGradient { .. }) => self.graph[user].inputs[0] == node,
            _ => false,
        }
    }
}
