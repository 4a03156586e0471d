//! Finds a training step's `frozen product + expansion of a narrow value`, which is an adapter in either direction.
//! The frozen product's kernel adds the expansion to its sums, so that it never reaches memory.

use std::collections::HashMap;

use dacapo_graph::{Binary, Graph, NodeId, Op};

use crate::plan::fusion::{K_TILE, launched_weight, same_pass};

#[derive(Clone, Copy)]
pub struct Lora {
    /// At most a chunk wide. It is another product of the same input, or was kept from the forward pass.
    pub narrow: NodeId,
    /// The product of that with a parameter.
    pub expansion: NodeId,
    pub sum: NodeId,
}

/// By the frozen product.
pub fn find(graph: &Graph, users: &[Vec<NodeId>]) -> HashMap<NodeId, Lora> {
    // `None` unless it is a product with one head and a launch.
    let has_parameter = |id: NodeId| {
        let weight = launched_weight(graph, id).filter(|_| graph[id].shape.heads == 1)?;
        Some(graph.parameters.contains(&weight))
    };
    let matched = |sum: NodeId| {
        let (Op::Binary(Binary::Add), &[frozen, expansion]) = (&graph[sum].op, &graph[sum].inputs[..]) else {
            return None;
        };
        if !has_parameter(expansion)? || has_parameter(frozen)? {
            return None;
        }
        let narrow = graph[expansion].inputs[0];
        let is_private = [frozen, expansion].iter().all(|id| users[id.0] == [sum]);
        let fits = graph[frozen].shape == graph[expansion].shape && graph[narrow].shape.width() <= K_TILE;
        let is_sibling = has_parameter(narrow) == Some(true) && graph[narrow].inputs == graph[frozen].inputs;
        (is_private && fits && (is_sibling || !same_pass(graph, narrow, frozen)))
            .then_some((frozen, Lora { narrow, expansion, sum }))
    };
    graph.ids().filter_map(matched).collect()
}
