//! The pass that turns a model into a training step: its loss, and then reverse-mode gradients.

mod checkpoint;
mod rules;

use std::ops::Range;

use self::checkpoint::Checkpoints;
use crate::builder::{Builder, Tensor};
use crate::error::{Error, Result};
use crate::ir::{Graph, Node, NodeId, Op, Rows, Shape, Training, Unary, WeightId};

impl Graph {
    /// Refuses a model in which a gradient would have to pass an operation that has no rule for it.
    pub fn for_training(self, parameters: Vec<WeightId>) -> Result<Self> {
        let forward = Self { parameters, ..self }.with_loss();
        let learns = forward.learners()?;
        let builder = Builder::extending(forward.clone());
        let mut backward = Backward {
            checkpoints: Checkpoints::new(&forward, &builder),
            gradients: vec![None; forward.nodes.len()],
            from_adapter: None,
            graph: &forward,
            builder: &builder,
            learns,
        };
        forward.ids().rev().for_each(|id| backward.visit(id));
        builder.take()
    }

    /// In the graph of a training step, the last node of the forward pass.
    pub fn loss(&self) -> NodeId {
        let is_loss = |&id: &NodeId| matches!(self[id].op, Op::Training(Training::Loss { .. }));
        self.ids().find(is_loss).expect("a training step has a loss")
    }

    /// Where each parameter lies in the lists of a [`TrainingState`](crate::TrainingState).
    pub fn parameter_ranges(&self) -> impl Iterator<Item = (WeightId, Range<usize>)> {
        self.parameters.iter().scan(0, |end, &id| {
            *end += self[id].len();
            Some((id, *end - self[id].len()..*end))
        })
    }

    /// Runs everything for every token, and ends in the loss. A soft cap on the logits is fused into the
    /// loss, which saves a buffer of the vocabulary's width.
    fn with_loss(mut self) -> Self {
        let mut renamed: Vec<NodeId> = Vec::new();
        self.tables.clear();
        for node in std::mem::take(&mut self.nodes) {
            let inputs: Vec<_> = node.inputs.iter().map(|input| renamed[input.0]).collect();
            renamed.push(match node.op {
                Op::SelectOutputs => inputs[0],
                _ => self.push(Node { inputs, rows: Rows::Tokens, ..node }),
            });
        }
        let (cap, inputs) = match self[self.logits()].op {
            Op::Unary(Unary::Cap(cap)) => (Some(cap), self.nodes.pop().expect("it was just read").inputs),
            _ => (None, vec![self.logits()]),
        };
        self.push(Node {
            op: Op::Training(Training::Loss { cap }),
            inputs,
            shape: Shape::flat(1),
            rows: Rows::Tokens,
        });
        self
    }

    /// Marks the nodes that depend on a parameter.
    fn learners(&self) -> Result<Vec<bool>> {
        let mut learns: Vec<bool> = Vec::new();
        for node in &self.nodes {
            let has_parameter = matches!(node.op, Op::MatMul(weight) if self.parameters.contains(&weight));
            learns.push(has_parameter || node.inputs.iter().any(|input| learns[input.0]));
        }
        // State outlasts a step, which training cannot allow even where no gradient reaches it.
        let ruleless = self.nodes.iter().zip(&learns).filter(|(node, _)| !rules::has_rule(self, node));
        let obstacles = ruleless.filter(|&(node, &learns)| learns || node.op.writes_state());
        let mut names: Vec<_> = obstacles.map(|(node, _)| node.op.name()).collect();
        names.sort_unstable();
        names.dedup();
        if !names.is_empty() {
            return Err(Error::Unsupported(format!(
                "this model cannot be fine-tuned, as there is no gradient for its {}; choose a dense model \
                 with plain attention",
                names.join(", ")
            )));
        }
        Ok(learns)
    }
}

struct Backward<'g> {
    /// The forward pass.
    graph: &'g Graph,
    builder: &'g Builder,
    checkpoints: Checkpoints<'g>,
    learns: Vec<bool>,
    /// Of each forward node, the sum of what its users have passed back so far.
    gradients: Vec<Option<Tensor<'g>>>,
    /// An adapter's input gradient, held back until it can be added to that of the GEMM that it adapts.
    from_adapter: Option<Tensor<'g>>,
}

impl<'g> Backward<'g> {
    /// `gradient` is only called for a node that depends on a parameter.
    fn pass_back(&mut self, to: NodeId, gradient: impl FnOnce(&mut Self) -> Tensor<'g>) {
        if self.learns[to.0] {
            let gradient = gradient(self);
            self.gradients[to.0] = Some(self.gradients[to.0].map_or(gradient, |earlier| earlier + gradient));
        }
    }
}
