//! The result of fusion.

use std::collections::HashMap;
use std::sync::Arc;

use dacapo_graph::{Graph, LogitNodes, NodeId, Op, Rows, WeightId};

use super::role::Alone;
use crate::plan::layout::{MatrixId, WeightLayout};
use crate::select::config::Epilogue;
use crate::select::tiles::K_TILE;

pub struct Fused {
    pub graph: Arc<Graph>,
    /// The nodes of a training step that run in chunks of tokens.
    pub logits: Option<LogitNodes>,
    pub users: Vec<Vec<NodeId>>,
    /// In the order in which they run. Row-wise operations are not among them.
    pub units: Vec<Unit>,
    pub gemms: Vec<FusedGemm>,
    pub weights: WeightLayout,
    pub(super) gemm_of: HashMap<NodeId, usize>,
}

#[derive(Clone, Copy)]
pub enum Unit {
    Gemm(usize),
    /// Those of this fused GEMM.
    UpProjections(usize),
    Alone(NodeId, Alone),
}

/// All GEMMs of one input, such as the projections of queries, keys and values.
pub struct FusedGemm {
    pub input: NodeId,
    /// In an MoE layer, the node that chooses the experts.
    pub experts: Option<NodeId>,
    pub rows: Rows,
    pub segments: Vec<Segment>,
    /// All that the launch computes, epilogues included.
    pub nodes: Vec<NodeId>,
    /// The GEMM of this one's LoRA down projections, which is launched just before it.
    pub lora_down: Option<usize>,
    /// In inference, those of its LoRA adapters, whose down projections are among its segments.
    pub up_projections: Vec<UpProjection>,
}

pub struct UpProjection {
    pub node: NodeId,
    pub down: NodeId,
    /// The product of `down` with a token's scale for each rank, if that is what it reads.
    pub scaled: Option<NodeId>,
    pub matrix: MatrixId,
}

/// One matrix of a fused GEMM.
pub struct Segment {
    pub matrix: MatrixId,
    pub epilogue: Epilogue,
    /// Of [`Epilogue::Capped`], or else zero.
    pub cap: f32,
    pub clamp: Clamp,
    /// The nodes that it yields, in the order of its rows.
    pub results: Vec<NodeId>,
    /// A LoRA adapter that it adds: the down projection's node, and the up projection's matrix.
    pub lora: Option<(NodeId, MatrixId)>,
}

/// The arguments of [`Epilogue::ClampedGated`] and [`Epilogue::CappedGated`]. `gemm/epilogue.cuh` has their formulas.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Clamp {
    /// Of the gate, and of the up projection.
    pub biases: [Option<WeightId>; 2],
    /// The gate's ceiling, inner scale and outer scale; the up projection's floor, ceiling and offset.
    pub numbers: [f32; 6],
}

impl Fused {
    /// The GEMM that alone reads `node`, if the node's values are its input as they are, with no padding.
    pub fn sole_reader(&self, node: NodeId) -> Option<&FusedGemm> {
        self.sole_padded_reader(node).filter(|gemm| self.graph[gemm.input].shape.dim.is_multiple_of(K_TILE))
    }

    /// The same for a launch that can pad its result to whole K tiles.
    pub fn sole_padded_reader(&self, mut node: NodeId) -> Option<&FusedGemm> {
        while let Some(user) = self.sole_user(node).filter(|&user| self.graph[user].op == Op::Reshape) {
            node = user;
        }
        self.only_gemm(node)
    }

    /// The GEMM whose input `node` is, if nothing else reads it.
    pub fn only_gemm(&self, node: NodeId) -> Option<&FusedGemm> {
        let mut gemms = self.users[node.0].iter().map(|user| self.gemm_of.get(user));
        let first = gemms.next()?;
        let gemm = &self.gemms[*first?];
        // Each chunk makes its own operand.
        let is_chunked = self.logits.as_ref().is_some_and(|logits| logits.input == node);
        (gemm.input == node && !is_chunked && gemms.all(|other| other == first)).then_some(gemm)
    }

    /// All that a unit computes.
    pub fn nodes_of(&self, unit: Unit) -> Vec<NodeId> {
        match unit {
            Unit::Gemm(index) => self.gemms[index].nodes.clone(),
            Unit::UpProjections(index) => {
                let ups = self.gemms[index].up_projections.iter();
                ups.flat_map(|up| [Some(up.node), up.scaled]).flatten().collect()
            }
            Unit::Alone(node, _) => vec![node],
        }
    }

    pub fn is_training(&self) -> bool {
        !self.graph.parameters.is_empty()
    }

    pub(super) fn sole_user(&self, node: NodeId) -> Option<NodeId> {
        if let [user] = self.users[node.0][..] { Some(user) } else { None }
    }
}
