//! Describes a fused GEMM to selection, and brings its input into an operand.

use dacapo_graph::{Binary, NodeId, Op};

use super::context::Lowering;
use super::requirement::Requirement;
use crate::plan::argument::Operand;
use crate::plan::fusion::{FusedGemm, Role, Segment, Unit};
use crate::select::gemm::tiled::Tiling;
use crate::select::gemm::{self, GemmDesc, GemmKind, SegmentDesc, moe};
use crate::select::tiles::K_TILE;

impl Lowering<'_> {
    pub fn gemm_desc(&self, gemm: &FusedGemm) -> GemmDesc {
        let segment = |segment: &Segment| SegmentDesc {
            matrix: self.fused.weights[segment.matrix].shape,
            epilogue: segment.epilogue,
            lora_rank: segment.lora.map_or(0, |(down, _)| self.graph[down].shape.dim),
        };
        let input = self.graph[gemm.input].shape;
        GemmDesc {
            segments: gemm.segments.iter().map(segment).collect(),
            tokens: self.bucket.rows(gemm.rows),
            k_tiles: input.dim.div_ceil(K_TILE),
            heads: self.graph[gemm.nodes[0]].shape.heads,
            input_heads: input.heads,
            routed: gemm.experts.is_some(),
            deterministic: self.deterministic,
            training: self.fused.is_training(),
        }
    }

    /// The GEMM's input in global memory, in tiles of `tile` rows. Its experts are then chosen too.
    pub fn gemm_input(&mut self, gemm: &FusedGemm, tile: usize) -> Operand {
        let mut requirements: Vec<_> = self.experts_requirement(gemm).into_iter().collect();
        let operand = self.operands.get(&gemm.input).copied().unwrap_or_else(|| {
            let shape = self.graph[gemm.input].shape;
            let width = shape.heads * shape.dim.next_multiple_of(K_TILE);
            let operand =
                self.operand(self.bucket.rows(gemm.rows), width, tile, self.needs_scales(gemm.input));
            requirements.push(self.input_requirement(gemm, Some(operand)));
            if self.fused.is_training() {
                requirements.extend(self.sibling_gradients(gemm.input));
            }
            operand
        });
        self.materialize(gemm.rows, requirements);
        self.saved_operands.insert(gemm.input, operand);
        operand
    }

    /// Kernels read the chosen experts one by one, so rows that are in memory will do however they are aligned.
    pub fn experts_requirement(&self, gemm: &FusedGemm) -> Option<Requirement> {
        gemm.experts.filter(|&experts| self.rows_of(experts).is_none()).map(Requirement::F32Rows)
    }

    pub fn input_requirement(&self, gemm: &FusedGemm, to: Option<Operand>) -> Requirement {
        let node = gemm.input;
        Requirement::Operand { node, shape: self.graph[node].shape, scaled: self.needs_scales(node), to }
    }

    /// The input of a later GEMM, which the launch that is being built must write.
    pub fn operand_for(&mut self, reader: &FusedGemm, scaled: bool) -> Operand {
        let (desc, shape) = (self.gemm_desc(reader), self.graph[reader.input].shape);
        let operand = match gemm::kind(&desc, self.target) {
            GemmKind::Gemv { tokens } | GemmKind::Gemm(Tiling { tokens, .. }) => {
                self.operand(desc.tokens, shape.width().next_multiple_of(K_TILE), tokens, scaled)
            }
            GemmKind::GroupedGemm(Tiling { tokens, .. }) => {
                self.operand(moe::max_slots(&desc, tokens), shape.dim, tokens, scaled)
            }
        };
        self.operands.insert(reader.input, operand);
        operand
    }

    /// Whether a node's rows need scales of their own to be sure of fitting f16. A norm's do not.
    fn needs_scales(&self, id: NodeId) -> bool {
        let node = &self.graph[id];
        match node.op {
            Op::RmsNorm { .. } => false,
            Op::Reshape | Op::SelectOutputs => self.needs_scales(node.inputs[0]),
            Op::Binary(Binary::Mul) if matches!(self.graph[node.inputs[1]].op, Op::Constant(_)) => {
                self.needs_scales(node.inputs[0])
            }
            _ => true,
        }
    }

    /// The inputs of the next backward GEMMs, as far as the row program that computes `node` can compute them too.
    /// A gated activation and its two gradients then read their wide rows only once.
    pub fn sibling_gradients(&mut self, node: NodeId) -> Vec<Requirement> {
        let (fused, graph) = (self.fused, self.graph);
        let is_waiting = |gemm: &&FusedGemm| {
            Role::of(graph, gemm.nodes[0]).is_transposed_gemm()
                && !self.done[gemm.nodes[0].0]
                && !self.operands.contains_key(&gemm.input)
        };
        let is_ready = |gemm: &&FusedGemm| {
            // A grouped GEMM's own operand would be sorted by expert.
            gemm.experts.is_none()
                && gemm.input != node
                && graph[gemm.input].shape == graph[node].shape
                && self.is_elementwise(gemm.input)
        };
        let gemms = fused.units.iter().filter_map(|unit| match *unit {
            Unit::Gemm(index) => Some(&fused.gemms[index]),
            Unit::UpProjections(_) | Unit::Alone(..) => None,
        });
        let ready: Vec<_> = gemms.filter(is_waiting).take_while(is_ready).collect();
        let requirement = |gemm: &FusedGemm| {
            let operand = self.operand_for(gemm, self.needs_scales(gemm.input));
            self.input_requirement(gemm, Some(operand))
        };
        ready.into_iter().map(requirement).collect()
    }

    /// Whether a node is an elementwise function of what is in memory, which takes no shared memory to compute.
    fn is_elementwise(&self, id: NodeId) -> bool {
        let node = &self.graph[id];
        let follows = |&input: &NodeId| self.graph[input].shape == node.shape && self.is_elementwise(input);
        self.rows_of(id).is_some()
            || (matches!(node.op, Op::Unary(_) | Op::Binary(_)) && node.inputs.iter().all(follows))
    }
}
