//! Decides, by structure alone, which nodes share a launch. The answer holds for every bucket, since it also
//! fixes how the weights are laid out.

mod activation;
mod fused;
mod lora;
mod lora_up;
mod role;
mod segments;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use dacapo_graph::{Graph, HeadSizes, Node, NodeId, Recurrence, RowOp};
pub use fused::{Clamp, Fused, FusedGemm, Segment, Unit, UpProjection};
pub use role::{Alone, InRow, Role, SHORT_ROWS, Scores};

use super::layout::{Contents, WeightLayout};

/// The kernels of attention and of the delta net move 32 values of a head at a time. The largest head is MLA's.
pub const HEAD_SIZES: HeadSizes = HeadSizes { multiple: 32, max: 576 };

impl Fused {
    pub fn new(graph: Arc<Graph>) -> Self {
        Self::with_weights(graph, WeightLayout::default())
    }

    /// Adds to `weights` what they lack. The result has a graph of its own if heads need padding.
    pub fn with_weights(graph: Arc<Graph>, weights: WeightLayout) -> Self {
        let graph = graph.with_padded_heads(HEAD_SIZES).map_or(graph, Arc::new);
        let users = graph.users();
        let loras = lora::find(&graph, &users);
        let (units, gemms, gemm_of) = (Vec::new(), Vec::new(), HashMap::new());
        let logits = if graph.parameters.is_empty() { None } else { graph.logit_nodes() };
        let mut fused = Self { graph: graph.clone(), logits, users, units, gemms, weights, gemm_of };
        // These become part of the frozen GEMMs beside them.
        let up_projections: HashSet<_> = loras.values().map(|lora| lora.up).collect();
        for id in graph.ids().filter(|id| !up_projections.contains(id)) {
            match Role::of(&graph, id) {
                Role::InRow(op) => fused.add_row_weights(op),
                Role::Gemm { .. } if fused.add_up_projection(id) => {}
                Role::Gemm { .. } => fused.add_gemm(id),
                Role::Alone(op) => fused.add_alone(id, op),
            }
        }
        (0..fused.gemms.len()).for_each(|gemm| fused.form_segments(gemm, &loras));
        fused
    }

    fn add_row_weights(&mut self, op: InRow<'_>) {
        match op {
            InRow::Constant(weight) | InRow::SmallGemm(weight) | InRow::RowWise(RowOp::Gather(weight)) => {
                self.weights.add_floats(&self.graph, weight)
            }
            InRow::RowWise(RowOp::Rope(rope)) => self.weights.add_rope(rope),
            InRow::RowWise(_) | InRow::Append(_) => {}
        }
    }

    fn add_alone(&mut self, id: NodeId, op: Alone) {
        match op {
            Alone::Lookup(weight) | Alone::TransposedInPlace(weight) => {
                self.weights.add_matrix(&self.graph, Contents::Stacked(vec![weight]));
            }
            Alone::Recurrence(Recurrence::Convolution { taps, .. }) | Alone::ConvolutionGradient(taps) => {
                self.weights.add_floats(&self.graph, taps)
            }
            Alone::Recurrence(Recurrence::LinearAttention { .. })
            | Alone::Attention(_)
            | Alone::TopBlocks { .. }
            | Alone::HostOffload(_)
            | Alone::Exchange(_)
            | Alone::Input
            | Alone::Loss { .. }
            | Alone::LossGradient { .. }
            | Alone::OutProd(_)
            | Alone::AttentionGradient(_)
            | Alone::LinearAttentionGradient(_) => {}
        }
        self.units.push(Unit::Alone(id, op));
    }

    /// Joins an earlier GEMM of the same input, or starts a new one.
    fn add_gemm(&mut self, id: NodeId) {
        let Node { ref inputs, rows, .. } = self.graph[id];
        let (input, experts) = (inputs[0], inputs.get(1).copied());
        let is_sibling = |gemm: &FusedGemm| {
            (gemm.input, gemm.experts, gemm.rows) == (input, experts, rows)
                && role::same_pass(&self.graph, gemm.nodes[0], id)
        };
        let index = self.gemms.iter().rposition(is_sibling).unwrap_or_else(|| {
            self.units.push(Unit::Gemm(self.gemms.len()));
            self.gemms.push(FusedGemm {
                input,
                experts,
                rows,
                segments: Vec::new(),
                nodes: Vec::new(),
                lora_down: None,
                up_projections: Vec::new(),
            });
            self.gemms.len() - 1
        });
        self.gemms[index].nodes.push(id);
        self.gemm_of.insert(id, index);
    }
}
