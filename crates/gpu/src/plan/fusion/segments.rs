//! Joins the weights of a fused GEMM into as few matrices as possible, and gives each its epilogue.

use std::collections::HashMap;

use dacapo_graph::{NodeId, Op, Unary, WeightId};

use super::activation::Activation;
use super::fused::{Clamp, Fused, FusedGemm, Segment};
use super::lora::Lora;
use super::role::Role;
use crate::plan::layout::Contents;
use crate::select::config::Epilogue;

/// A segment whose matrix has no place yet.
struct Draft {
    contents: Contents,
    epilogue: Epilogue,
    cap: f32,
    clamp: Clamp,
    results: Vec<NodeId>,
}

impl Draft {
    fn new(contents: Contents, epilogue: Epilogue, result: NodeId) -> Self {
        Self { contents, epilogue, cap: 0.0, clamp: Clamp::default(), results: vec![result] }
    }
}

impl Fused {
    pub(super) fn form_segments(&mut self, index: usize, loras: &HashMap<NodeId, Lora>) {
        let mut absorbed = self.split_off_lora_down(index, loras);
        let drafts = self.draft_segments(&self.gemms[index], &mut absorbed);
        self.gemms[index].nodes.extend(absorbed);
        for Draft { contents, epilogue, cap, clamp, mut results } in drafts {
            // A frozen weight's transpose is made from its resident matrix.
            if let Contents::Transposed(weight) = contents
                && !self.graph.parameters.contains(&weight)
            {
                self.weights.add_matrix(&self.graph, Contents::Stacked(vec![weight]));
            }
            let lora = loras.get(&results[0]).copied().map(|Lora { down, up, sum }| {
                results = vec![sum];
                self.gemms[index].nodes.extend([up, sum]);
                let transposed = Role::of(&self.graph, up).is_transposed_gemm();
                let contents = Contents::LoraUp { weight: self.weight_of(up), transposed };
                (down, self.weights.add_matrix(&self.graph, contents))
            });
            let matrix = self.weights.add_matrix(&self.graph, contents);
            self.gemms[index].segments.push(Segment { matrix, epilogue, cap, clamp, results, lora });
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
            self.gemms.push(FusedGemm {
                segments: Vec::new(),
                nodes: nodes.clone(),
                up_projections: Vec::new(),
                ..*gemm
            });
            self.form_segments(down, loras);
            self.gemms[index].lora_down = Some(down);
        }
        nodes
    }

    /// Skips the nodes in `absorbed`, and adds to it those that an epilogue computes.
    fn draft_segments(&self, gemm: &FusedGemm, absorbed: &mut Vec<NodeId>) -> Vec<Draft> {
        let mut drafts = Vec::new();
        // The backward pass needs the gate and the up projection themselves.
        for &first in gemm.nodes.iter().filter(|_| !self.is_training()) {
            if let Some(Activation { epilogue, clamp, up, result, nodes }) =
                self.match_activation(first, gemm)
            {
                let interleaved = |up| Contents::Interleaved(self.weight_of(first), self.weight_of(up));
                let contents = up.map_or_else(|| self.contents_of(first), interleaved);
                drafts.push(Draft { clamp, ..Draft::new(contents, epilogue, result) });
                absorbed.extend(nodes);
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

    pub(super) fn weight_of(&self, node: NodeId) -> WeightId {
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
