//! The pass that adds low-rank adapters (LoRA) to a model's weights.

use crate::ir::{Binary, Graph, Node, NodeId, Op, Shape, Weight, WeightId};

/// A LoRA adapter, which adds `b * a` to a weight. For a table that is looked up, `a` is a table as well.
#[derive(Clone)]
pub struct LowRank {
    /// `[groups, rank, columns]`, or `[1, tokens, rank]`.
    pub a: Weight,
    /// `[groups, rows, rank]`, or `[1, columns, rank]`.
    pub b: Weight,
}

impl Graph {
    /// Asks `adapter_of(weight, is_table)` about each use of a matrix. The adapters' weights are appended.
    pub fn adapted<E>(
        mut self,
        mut adapter_of: impl FnMut(&Weight, bool) -> Result<Option<LowRank>, E>,
    ) -> Result<Self, E> {
        let mut renamed: Vec<NodeId> = Vec::new();
        self.tables.clear();
        for mut node in std::mem::take(&mut self.nodes) {
            node.inputs.iter_mut().for_each(|input| *input = renamed[input.0]);
            let mut result = self.push(node.clone());
            if let Op::Lookup(weight) | Op::MatMul(weight) | Op::ExpertMatMul(weight) = node.op
                && let Some(adapter) = adapter_of(&self[weight], matches!(node.op, Op::Lookup(_)))?
            {
                let inputs = vec![result, self.low_rank(&node, adapter)];
                result = self.push(Node { op: Op::Binary(Binary::Add), inputs, ..node });
            }
            renamed.push(result);
        }
        Ok(self)
    }

    fn low_rank(&mut self, node: &Node, LowRank { a, b }: LowRank) -> NodeId {
        let shape = Shape { dim: b.columns, ..node.shape };
        let [a, b] = [a, b].map(|weight| {
            self.weights.push(weight);
            WeightId(self.weights.len() - 1)
        });
        let is_table = matches!(node.op, Op::Lookup(_));
        let gemm = if matches!(node.op, Op::ExpertMatMul(_)) { Op::ExpertMatMul } else { Op::MatMul };
        let (down, up) = (if is_table { Op::Lookup(a) } else { gemm(a) }, gemm(b));
        let narrow = self.push(Node { op: down, shape, ..node.clone() });
        let inputs = [narrow].into_iter().chain(node.inputs.get(1).copied()).collect();
        self.push(Node { op: up, inputs, ..node.clone() })
    }
}
