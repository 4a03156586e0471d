//! Decides, by structure alone, which nodes share a launch. The answer holds for every bucket,
//! since it also fixes how weights are laid out.
//!
//! Lookups, products, attention and recurrences each get a launch. All else stays within a row, and
//! is left for [`crate::plan::lower`] to run as a row program just before the launch that needs it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use dacapo_graph::{Binary, Graph, NodeId, Op, Rows, Training, Unary, Weight, WeightId};

use crate::plan::low_rank::{self, Lora};
use crate::plan::weights::{Contents, MatrixId, WeightLayout};

/// Columns in a chunk of a matrix or an operand.
pub const K_TILE: usize = 64;

/// How a part's sums end. The names are those in `epilogue.cuh`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    Plain,
    Capped(f32),
    SiluGated,
    GeluGated,
}

/// One matrix of a product.
pub struct Segment {
    pub matrix: MatrixId,
    pub epilogue: Epilogue,
    /// The nodes that it yields, in the order of its rows.
    pub results: Vec<NodeId>,
    /// An adapter that it adds: the narrow node, and the matrix that expands it.
    pub adapter: Option<(NodeId, MatrixId)>,
}

/// All products of one input.
pub struct FusedGemm {
    pub input: NodeId,
    pub experts: Option<NodeId>,
    pub rows: Rows,
    pub segments: Vec<Segment>,
    pub nodes: Vec<NodeId>,
    /// Another product, which yields the narrow nodes of this one's adapters and is launched just before it.
    pub narrowing: Option<usize>,
}

#[derive(Clone, Copy)]
pub enum Unit {
    Lookup(NodeId, MatrixId),
    FusedGemm(usize),
    /// Attention, a convolution, a delta net, a hand-over, or any of training's other operations.
    Single(NodeId),
}

pub struct Fused {
    pub graph: Arc<Graph>,
    pub users: Vec<Vec<NodeId>>,
    pub units: Vec<Unit>,
    pub products: Vec<FusedGemm>,
    pub weights: WeightLayout,
    product_of: HashMap<NodeId, usize>,
    loras: HashMap<NodeId, Lora>,
}

impl Fused {
    pub fn new(graph: Arc<Graph>) -> Self {
        Self::with_weights(graph, WeightLayout::default())
    }

    /// Adds to `weights` what they lack.
    pub fn with_weights(graph: Arc<Graph>, weights: WeightLayout) -> Self {
        let users = graph.users();
        let mut fused = Self {
            loras: low_rank::find(&graph, &users),
            users,
            units: Vec::new(),
            products: Vec::new(),
            weights,
            product_of: HashMap::new(),
            graph: graph.clone(),
        };
        let expansions: HashSet<_> = fused.loras.values().map(|adapter| adapter.expansion).collect();
        for id in graph.ids().filter(|id| !expansions.contains(id)) {
            match &graph[id].op {
                &Op::Lookup(table) => {
                    let matrix = fused.weights.matrix(&graph, Contents::Stacked(vec![table]));
                    fused.units.push(Unit::Lookup(id, matrix));
                }
                _ if launched_weight(&graph, id).is_some() => fused.join_product(id),
                &Op::MatMul(weight) | &Op::Constant(weight) => fused.weights.add_floats(&graph, weight),
                Op::Rope(rope) => fused.weights.add_rope(rope),
                &Op::Convolution { taps, .. } => {
                    fused.weights.add_floats(&graph, taps);
                    fused.units.push(Unit::Single(id));
                }
                Op::Attention { .. } | Op::DeltaNet { .. } | Op::HostOffload(_) | Op::Training(_) => {
                    fused.units.push(Unit::Single(id))
                }
                _ => {}
            }
        }
        (0..fused.products.len()).for_each(|product| fused.form_segments(product));
        fused
    }

    /// The product that alone reads `node`, if the node's values are its operand's, with no padding.
    pub fn sole_reader(&self, mut node: NodeId) -> Option<&FusedGemm> {
        while let Some(user) = self.sole_user(node).filter(|&user| self.graph[user].op == Op::Reshape) {
            node = user;
        }
        self.only_product(node).filter(|_| self.graph[node].shape.dim.is_multiple_of(K_TILE))
    }

    /// The product whose input `node` is, if nothing else reads it.
    pub fn only_product(&self, node: NodeId) -> Option<&FusedGemm> {
        let mut products = self.users[node.0].iter().map(|user| self.product_of.get(user));
        let first = products.next()?;
        let product = &self.products[*first?];
        (product.input == node && products.all(|other| other == first)).then_some(product)
    }

    pub fn is_training(&self) -> bool {
        !self.graph.parameters.is_empty()
    }

    fn sole_user(&self, node: NodeId) -> Option<NodeId> {
        if let [user] = self.users[node.0][..] { Some(user) } else { None }
    }

    fn weight_of(&self, node: NodeId) -> WeightId {
        launched_weight(&self.graph, node).expect("only products join a product")
    }

    /// The matrix of one product by itself.
    fn contents_of(&self, node: NodeId) -> Contents {
        match self.graph[node].op {
            Op::Training(_) => Contents::Transposed(self.weight_of(node)),
            _ => Contents::Stacked(vec![self.weight_of(node)]),
        }
    }

    fn join_product(&mut self, id: NodeId) {
        let node = &self.graph[id];
        let (input, experts, rows) = (node.inputs[0], node.inputs.get(1).copied(), node.rows);
        let sibling = self.products.iter().rposition(|p| {
            (p.input, p.experts, p.rows) == (input, experts, rows) && same_pass(&self.graph, p.nodes[0], id)
        });
        let index = sibling.unwrap_or_else(|| {
            self.units.push(Unit::FusedGemm(self.products.len()));
            self.products.push(FusedGemm {
                input,
                experts,
                rows,
                segments: Vec::new(),
                nodes: Vec::new(),
                narrowing: None,
            });
            self.products.len() - 1
        });
        self.products[index].nodes.push(id);
        self.product_of.insert(id, index);
    }

    /// Matches `activation(gate) * up` from its gate: the ending, and the activation, up and result nodes.
    fn gated(&self, gate: NodeId, product: &FusedGemm) -> Option<(Epilogue, [NodeId; 3])> {
        let graph = &self.graph;
        let activation = self.sole_user(gate)?;
        let epilogue = match graph[activation].op {
            Op::Unary(Unary::Silu) => Epilogue::SiluGated,
            Op::Unary(Unary::Gelu) => Epilogue::GeluGated,
            _ => return None,
        };
        let result = self.sole_user(activation).filter(|&user| graph[user].op == Op::Binary(Binary::Mul))?;
        let up = *graph[result].inputs.iter().find(|input| product.nodes.contains(input))?;
        let [gates, ups] = [gate, up].map(|node| &graph[self.weight_of(node)]);
        let alike =
            gates.block_type == ups.block_type && gates.rows == ups.rows && gates.rows.is_multiple_of(K_TILE);
        // Sorted by expert, the result only suits a product with the same experts.
        let reader = self.sole_reader(result)?;
        let suits = reader.experts == product.experts && graph[reader.input].shape == graph[result].shape;
        (alike && suits && self.sole_user(up).is_some()).then_some((epilogue, [activation, up, result]))
    }

    /// Gives the narrow nodes that a product's own adapters need to another product, and returns them.
    fn split_narrowing(&mut self, index: usize) -> Vec<NodeId> {
        let product = &self.products[index];
        let narrow = product.nodes.iter().filter_map(|node| Some(self.loras.get(node)?.narrow));
        let mut nodes: Vec<_> = narrow.filter(|node| product.nodes.contains(node)).collect();
        nodes.dedup();
        if !nodes.is_empty() {
            let narrowing = self.products.len();
            self.products.push(FusedGemm { segments: Vec::new(), nodes: nodes.clone(), ..*product });
            self.form_segments(narrowing);
            self.products[index].narrowing = Some(narrowing);
        }
        nodes
    }

    fn form_segments(&mut self, index: usize) {
        let mut absorbed = self.split_narrowing(index);
        let (graph, product) = (self.graph.clone(), &self.products[index]);
        let mut segments: Vec<(Contents, Epilogue, Vec<NodeId>)> = Vec::new();
        // Training needs each frozen weight as a matrix of its own, which all its passes can then share.
        let may_join = |weight: WeightId| !self.is_training() || graph.parameters.contains(&weight);
        for &gate in product.nodes.iter().filter(|_| !self.is_training()) {
            if let Some((epilogue, [activation, up, result])) = self.gated(gate, product) {
                segments.push((
                    Contents::Interleaved(self.weight_of(gate), self.weight_of(up)),
                    epilogue,
                    vec![result],
                ));
                absorbed.extend([gate, activation, up, result]);
            }
        }
        for &node in &product.nodes {
            if absorbed.contains(&node) {
                continue;
            }
            let weight = self.weight_of(node);
            if matches!(graph[node].op, Op::Training(_)) {
                segments.push((self.contents_of(node), Epilogue::Plain, vec![node]));
                continue;
            }
            if let Some(user) = self.sole_user(node)
                && let Op::Unary(Unary::Cap(cap)) = graph[user].op
            {
                segments.push((Contents::Stacked(vec![weight]), Epilogue::Capped(cap), vec![user]));
                absorbed.push(user);
                continue;
            }
            let stacks = |other: WeightId| {
                let alike = graph[other].block_type == graph[weight].block_type && graph[weight].groups == 1;
                alike && may_join(weight) && may_join(other)
            };
            let open = segments.iter_mut().find_map(|part| match part {
                (Contents::Stacked(weights), Epilogue::Plain, results) if stacks(weights[0]) => {
                    Some((weights, results))
                }
                _ => None,
            });
            match open {
                Some((weights, results)) if product.experts.is_none() => {
                    weights.push(weight);
                    results.push(node);
                }
                _ => segments.push((Contents::Stacked(vec![weight]), Epilogue::Plain, vec![node])),
            }
        }
        self.products[index].nodes.extend(absorbed);
        for (contents, epilogue, mut results) in segments {
            if let Contents::Transposed(weight) = contents
                && !graph.parameters.contains(&weight)
            {
                self.weights.matrix(&graph, Contents::Stacked(vec![weight]));
            }
            let adapter = self.loras.get(&results[0]).copied().map(|Lora { narrow, expansion, sum }| {
                results = vec![sum];
                self.products[index].nodes.extend([expansion, sum]);
                (narrow, self.weights.matrix(&graph, self.contents_of(expansion)))
            });
            let matrix = self.weights.matrix(&graph, contents);
            self.products[index].segments.push(Segment { matrix, epilogue, results, adapter });
        }
    }
}

/// Products with at most this many weight rows reduce over the block. Other small ones loop over the columns.
pub const SHORT_ROWS: usize = 4;

/// The weight of a node that is a product and gets a launch.
pub fn launched_weight(graph: &Graph, node: NodeId) -> Option<WeightId> {
    match graph[node].op {
        Op::MatMul(weight) if stays_in_row(&graph[weight]) && !graph.parameters.contains(&weight) => None,
        Op::MatMul(weight) | Op::ExpertMatMul(weight) | Op::Training(Training::Transposed(weight)) => {
            Some(weight)
        }
        _ => None,
    }
}

/// False if one is of training's forward pass and the other of its backward pass.
pub fn same_pass(graph: &Graph, one: NodeId, other: NodeId) -> bool {
    graph.parameters.is_empty() || (one > graph.loss()) == (other > graph.loss())
}

/// Whether a product is too small to be worth a launch.
fn stays_in_row(weight: &Weight) -> bool {
    weight.groups == 1 && weight.len() <= 1 << 14 && (weight.rows <= SHORT_ROWS || weight.columns <= 16)
}
