//! Finds the LoRA adapters of an inference graph. Their down projections are segments of the GEMM beside them, and all
//! their up projections share the next launch. The weights' layout is then the same for a GEMV as for a GEMM.

use dacapo_gguf::BlockType;
use dacapo_graph::{Binary, NodeId, Op};

use super::fused::{Fused, Unit, UpProjection};
use super::role::Role;
use crate::plan::layout::Contents;
use crate::select::lora::MAX_UP_RANK;

impl Fused {
    /// Returns false unless the GEMM `node` is an up projection.
    pub(super) fn add_up_projection(&mut self, node: NodeId) -> bool {
        let Some((gemm, down, scaled)) = self.match_up_projection(node) else { return false };
        let matrix = self.weights.add_matrix(&self.graph, Contents::Stacked(vec![self.weight_of(node)]));
        if self.gemms[gemm].up_projections.is_empty() {
            self.units.push(Unit::UpProjections(gemm));
        }
        self.gemms[gemm].up_projections.push(UpProjection { node, down, scaled, matrix });
        true
    }

    /// The fused GEMM, the down projection, and its product with a token's scales if it has such.
    fn match_up_projection(&self, node: NodeId) -> Option<(usize, NodeId, Option<NodeId>)> {
        let graph = &self.graph;
        let (weight, &[input]) = (&graph[Role::of(graph, node).gemm_weight()?], &graph[node].inputs[..])
        else {
            return None;
        };
        let is_float = matches!(weight.block_type, BlockType::F32 | BlockType::F16 | BlockType::BF16);
        if self.is_training() || !is_float || weight.columns > MAX_UP_RANK || graph[node].shape.heads > 1 {
            return None;
        }
        let scaled =
            Some(input).filter(|&id| self.is_scaled_by_token(id) && self.sole_user(id) == Some(node));
        let scaled = scaled.filter(|&id| graph[graph[id].inputs[1]].shape == graph[id].shape);
        let down = scaled.map_or(input, |id| graph[id].inputs[0]);
        let &gemm = self.gemm_of.get(&down)?;

        let next = self.sole_user(node)?;
        let sum = if self.is_scaled_by_token(next) { self.sole_user(next)? } else { next };
        let is_adapter = graph[sum].op == Op::Binary(Binary::Add)
            && self.gemm_of.get(&graph[sum].inputs[0]) == Some(&gemm);
        (is_adapter && self.sole_user(down) == Some(scaled.unwrap_or(node))).then_some((gemm, down, scaled))
    }

    fn is_scaled_by_token(&self, id: NodeId) -> bool {
        let graph = &self.graph;
        let is_input = |factor: NodeId| {
            matches!(graph[factor].op, Op::Slice { .. })
                && matches!(graph[graph[factor].inputs[0]].op, Op::TokenInput(_))
        };
        graph[id].op == Op::Binary(Binary::Mul) && is_input(graph[id].inputs[1])
    }
}
