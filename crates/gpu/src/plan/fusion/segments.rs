//! Joins the weights of a fused GEMM into as few matrices as possible, and gives each its epilogue.

use std::collections::HashMap;

use dacapo_graph::{Binary, NodeId, Op, Unary, WeightId};

use super::fused::{Fused, FusedGemm, Segment};
use super::lora::Lora;
use super::role::Role;
use crate::plan::layout::Contents;
use crate::select::config::Epilogue;
use crate::select::tiles::K_TILE;

/// A segment whose matrix has no place yet.
struct Draft {
    contents: Contents,
    epilogue: Epilogue,
    cap: f32,
    results: Vec<NodeId>,
}

impl Draft {
    fn new(contents: Contents, epilogue: Epilogue, result: NodeId) -> Self {
        Self { contents, epilogue, cap: 0.0, results: vec![result] }
    }
}

impl Fused {
    pub(super) fn form_segments(&mut self, index: usize, loras: &HashMap<NodeId, Lora>) {
        let mut absorbed = self.split_off_lora_down(index, loras);
        let drafts = self.draft_segments(&self.gemms[index], &mut absorbed);
        self.gemms[index].nodes.extend(absorbed);
        for Draft { contents, epilogue, cap, mut results } in drafts {
            // A frozen weight's transpose is made from its resident matrix.
            if let Contents::Transposed(weight) = contents
                && !self.graph.parameters.contains(&weight)
            {
                self.weights.add_matrix(&self.graph, Contents::Stacked(vec![weight]));
            }
            let lora = loras.get(&results[0]).copied().map(|Lora { down, up, sum }| {
                results = vec![sum];
                self.gemms[index].nodes.extend([up, sum]);
                let contents = self.contents_of(up);
                (down, self.weights.add_matrix(&self.graph, contents))
            });
            let matrix = self.weights.add_matrix(&self.graph, contents);
            self.gemms[index].segments.push(Segment { matrix, epilogue, cap, results, lora });
        }
    }

    /// Moves the down projections that a GEMM's own adapters need into a GEMM before it, and returns them.
    fn split_off_lora_down(&mut self, index: usize, loras: &HashMap<NodeId, Lora>) -> Vec<NodeId> {
        let gemm = &self.gemms[index];
        let needed = gemm.nodes.iter().filter_map(|node| Some(loras.get(node)?.down));
        let mut nodes: Vec<_> = needed.filter(|node| gemm.nodes.contains(node)).collect();
        nodes.dedup();
        if !nodes.is_empty() {
            let down = self.gemms.len();
            self.gemms.push(FusedGemm { segments: Vec::new(), nodes: nodes.clone(), ..*gemm });
            self.form_segments(down, loras);
            self.gemms[index].lora_down = Some(down);
        }
        nodes
    }

    /// Skips the nodes in `absorbed`, and adds to it those that an epilogue computes.
    fn draft_segments(&self, gemm: &FusedGemm, absorbed: &mut Vec<NodeId>) -> Vec<Draft> {
        let mut drafts = Vec::new();
        // The backward pass needs the gate and the up projection themselves.
        for &gate in gemm.nodes.iter().filter(|_| !self.is_training()) {
            if let Some((epilogue, [activation, up, result])) = self.match_gated(gate, gemm) {
                drafts.push(Draft::new(
                    Contents::Interleaved(self.weight_of(gate), self.weight_of(up)),
                    epilogue,
                    result,
                ));
                absorbed.extend([gate, activation, up, result]);
            }
        }
        for &node in &gemm.nodes {
            if absorbed.contains(&node) {
                continue;
            }
            let contents = self.contents_of(node);
            if matches!(contents, Contents::Transposed(_)) {
                drafts.push(Draft::new(contents, Epilogue::Plain, node));
            } else if let Some(user) = self.sole_user(node)
                && let Op::Unary(Unary::Cap(cap)) = self.graph[user].op
            {
                drafts.push(Draft { cap, ..Draft::new(contents, Epilogue::Capped, user) });
                absorbed.push(user);
            } else if gemm.experts.is_some() || !self.stack(&mut drafts, node) {
                drafts.push(Draft::new(contents, Epilogue::Plain, node));
            }
        }
        drafts
    }

    /// Adds a node's weight to a plain segment of the same block type, if there is one.
    fn stack(&self, drafts: &mut [Draft], node: NodeId) -> bool {
        let (graph, weight) = (&self.graph, self.weight_of(node));
        // Training needs each frozen weight as a matrix of its own, which all its passes can then share.
        let may_join = |weight: WeightId| !self.is_training() || graph.parameters.contains(&weight);
        let stacks_on = |other: WeightId| {
            let is_alike = graph[other].block_type == graph[weight].block_type && graph[weight].groups == 1;
            is_alike && may_join(weight) && may_join(other)
        };
        for draft in drafts {
            if let Draft { contents: Contents::Stacked(weights), epilogue: Epilogue::Plain, results, .. } =
                draft
                && stacks_on(weights[0])
            {
                weights.push(weight);
                results.push(node);
                return true;
            }
        }
        false
    }

    /// Matches `activation(gate) * up` from its gate. Returns the epilogue, and the activation, up and result.
    fn match_gated(&self, gate: NodeId, gemm: &FusedGemm) -> Option<(Epilogue, [NodeId; 3])> {
        let graph = &self.graph;
        let activation = self.sole_user(gate)?;
        let epilogue = match graph[activation].op {
            Op::Unary(Unary::Silu) => Epilogue::SiluGated,
            Op::Unary(Unary::Gelu) => Epilogue::GeluGated,
            _ => return None,
        };
        let result = self.sole_user(activation).filter(|&user| graph[user].op == Op::Binary(Binary::Mul))?;
        let up = *graph[result].inputs.iter().find(|input| gemm.nodes.contains(input))?;
        let [gates, ups] = [gate, up].map(|node| &graph[self.weight_of(node)]);
        let is_alike =
            gates.block_type == ups.block_type && gates.rows == ups.rows && gates.rows.is_multiple_of(K_TILE);
        // The result may be sorted by expert, which only a GEMM with the same experts can read.
        let reader = self.sole_reader(result)?;
        let suits = reader.experts == gemm.experts && graph[reader.input].shape == graph[result].shape;
        (is_alike && suits && self.sole_user(up).is_some()).then_some((epilogue, [activation, up, result]))
    }

    fn weight_of(&self, node: NodeId) -> WeightId {
        Role::of(&self.graph, node).gemm_weight().expect("only GEMMs join a fused GEMM")
    }

    /// The matrix of one GEMM by itself.
    fn contents_of(&self, node: NodeId) -> Contents {
        if Role::of(&self.graph, node).is_transposed_gemm() {
            Contents::Transposed(self.weight_of(node))
        } else {
            Contents::Stacked(vec![self.weight_of(node)])
        }
    }
}
