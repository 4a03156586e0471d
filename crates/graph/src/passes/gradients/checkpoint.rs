//! Gradient checkpointing by layer. The forward pass keeps the values that cross a layer's boundary, and the
//! low-rank values within adapters. The backward pass recomputes any other value that it needs.

use crate::builder::{Builder, Tensor};
use crate::ir::{Graph, Node, NodeId, Op};

/// Up to this rank, an adapter's down projection is kept: it is small, and recomputing it reads a wide input.
const NARROW: usize = 64;

pub struct Checkpoints<'g> {
    graph: &'g Graph,
    builder: &'g Builder,
    /// For each forward node, the node that has its values during the backward pass.
    known: Vec<Option<NodeId>>,
}

impl<'g> Checkpoints<'g> {
    pub fn new(graph: &'g Graph, builder: &'g Builder) -> Self {
        let last_users: Vec<_> = graph
            .users()
            .iter()
            .enumerate()
            .map(|(id, users)| users.last().map_or(id, |user| user.0))
            .collect();
        let starts = layer_starts(graph, &last_users);
        let layer = |id: usize| starts.partition_point(|&start| start <= id);
        let is_narrow = |node: &Node| match node.op {
            Op::MatMul(weight) if graph.parameters.contains(&weight) => {
                graph[weight].rows <= NARROW.min(graph[weight].columns)
            }
            _ => false,
        };
        let is_kept = |id: &NodeId| {
            costs_nothing(&graph[*id].op)
                || is_narrow(&graph[*id])
                || layer(id.0) == starts.len()
                || layer(last_users[id.0]) > layer(id.0)
        };
        Self { graph, builder, known: graph.ids().map(|id| Some(id).filter(is_kept)).collect() }
    }

    pub fn value(&mut self, id: NodeId) -> Tensor<'g> {
        let node = &self.graph[id];
        if let Some(known) = self.known[id.0] {
            return Tensor { builder: self.builder, id: known, shape: node.shape };
        }
        let inputs: Vec<_> = node.inputs.iter().map(|&input| self.value(input).id).collect();
        let again = self.builder.node(node.op.clone(), &inputs, node.shape);
        // An activation is cheaper to apply once more than to write and read back.
        self.known[id.0] = Some(again.id).filter(|_| !matches!(node.op, Op::Unary(_)));
        again
    }
}

/// Whether its values are in memory anyway.
fn costs_nothing(op: &Op) -> bool {
    matches!(op, Op::Constant(_) | Op::Append(_))
}

/// After each attention and before the next, the last node at which the fewest values are alive.
fn layer_starts(graph: &Graph, last_users: &[usize]) -> Vec<usize> {
    let mut changes = vec![0; graph.nodes.len() + 1];
    for (id, node) in graph.nodes.iter().enumerate().filter(|(_, node)| !costs_nothing(&node.op)) {
        changes[id + 1] += node.shape.width() as isize;
        changes[last_users[id] + 1] -= node.shape.width() as isize;
    }
    let (mut starts, mut alive, mut fewest): (Vec<usize>, _, _) = (Vec::new(), 0, 0);
    for (id, node) in graph.nodes.iter().enumerate() {
        alive += changes[id];
        if let Some(start) = starts.last_mut().filter(|_| alive <= fewest) {
            (*start, fewest) = (id, alive);
        }
        if matches!(node.op, Op::Attention { .. }) {
            starts.push(id);
            fewest = isize::MAX;
        }
    }
    starts
}
