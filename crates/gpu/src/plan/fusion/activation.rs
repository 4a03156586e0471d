//! Matches the activations between the two GEMMs of an MLP, which become the first one's epilogue.

use dacapo_graph::{Binary, NodeId, Op, Unary, WeightId};

use super::fused::{Clamp, Fused, FusedGemm};
use crate::select::config::Epilogue;
use crate::select::tiles::ROW_TILE;

/// The numbers of a [`Clamp`] that changes nothing.
const NEUTRAL: [f32; 6] = [f32::INFINITY, 1.0, 1.0, f32::NEG_INFINITY, f32::INFINITY, 0.0];

pub struct Activation {
    pub epilogue: Epilogue,
    pub clamp: Clamp,
    /// The up projection, if there is a gate.
    pub up: Option<NodeId>,
    pub result: NodeId,
    /// All that the segment computes, from its GEMMs to the result.
    pub nodes: Vec<NodeId>,
}

/// Follows a GEMM's result through operations that nothing else reads.
struct Chain<'a> {
    fused: &'a Fused,
    last: NodeId,
    nodes: Vec<NodeId>,
}

impl<'a> Chain<'a> {
    fn new(fused: &'a Fused, start: NodeId) -> Self {
        Self { fused, last: start, nodes: vec![start] }
    }

    /// Steps to the next node, if it is a unary operation that `accept` takes.
    fn unary<T>(&mut self, accept: impl FnOnce(Unary) -> Option<T>) -> Option<T> {
        let next = self.fused.sole_user(self.last)?;
        let Op::Unary(function) = self.fused.graph[next].op else { return None };
        let found = accept(function)?;
        self.last = next;
        self.nodes.push(next);
        Some(found)
    }

    fn ceiling(&mut self) -> f32 {
        self.unary(|next| if let Unary::AtMost(ceiling) = next { Some(ceiling) } else { None })
            .unwrap_or(f32::INFINITY)
    }

    fn floor(&mut self) -> Option<f32> {
        self.unary(|next| if let Unary::AtLeast(floor) = next { Some(floor) } else { None })
    }

    fn scale(&mut self) -> f32 {
        self.unary(|next| if let Unary::Affine { scale, offset: 0.0 } = next { Some(scale) } else { None })
            .unwrap_or(1.0)
    }

    fn offset(&mut self) -> f32 {
        self.unary(|next| if let Unary::Affine { scale: 1.0, offset } = next { Some(offset) } else { None })
            .unwrap_or(0.0)
    }

    /// Steps over the addition of a bias, which in an MoE layer must be that of the GEMM's own experts.
    fn bias(&mut self, experts: Option<NodeId>) -> Option<WeightId> {
        let graph = &self.fused.graph;
        let sum = self.fused.sole_user(self.last).filter(|&sum| graph[sum].op == Op::Binary(Binary::Add))?;
        let bias = &graph[graph[sum].inputs[1]];
        let weight = match (&bias.op, experts) {
            (&Op::Gather(table), Some(experts)) if bias.inputs == [experts] => table,
            (&Op::Constant(values), None) => values,
            _ => return None,
        };
        (bias.shape == graph[sum].shape).then(|| {
            self.last = sum;
            self.nodes.push(sum);
            weight
        })
    }
}

impl Fused {
    /// Matches from the GEMM `first`, which is the gate if there is one.
    pub(super) fn match_activation(&self, first: NodeId, gemm: &FusedGemm) -> Option<Activation> {
        let found = self
            .match_gated(first, gemm)
            .or_else(|| self.match_capped(first, gemm))
            .or_else(|| self.match_squared_relu(first))
            .or_else(|| self.match_gelu(first))?;
        // The result may be sorted by expert, which only a GEMM with the same experts can read.
        let reader = match found.epilogue {
            Epilogue::Gelu | Epilogue::GeluErf => self.sole_padded_reader(found.result)?,
            _ => self.sole_reader(found.result)?,
        };
        (reader.experts == gemm.experts && self.graph[reader.input].shape == self.graph[found.result].shape)
            .then_some(found)
    }

    /// `activation(gate) * up`. A SwiGLU may have biases, clamps and factors.
    fn match_gated(&self, first: NodeId, gemm: &FusedGemm) -> Option<Activation> {
        let graph = &self.graph;
        let mut gate = Chain::new(self, first);
        let (gate_bias, gate_ceiling, inner_scale) = (gate.bias(gemm.experts), gate.ceiling(), gate.scale());
        let function = gate.unary(Some)?;
        let outer_scale = gate.scale();
        let result = self.sole_user(gate.last).filter(|&user| graph[user].op == Op::Binary(Binary::Mul))?;

        gemm.nodes.iter().filter(|&&other| other != first).find_map(|&other| {
            let mut up = Chain::new(self, other);
            let biases = [gate_bias, up.bias(gemm.experts)];
            let floor = up.floor().unwrap_or(f32::NEG_INFINITY);
            let numbers = [gate_ceiling, inner_scale, outer_scale, floor, up.ceiling(), up.offset()];
            let epilogue = match (function, biases == [None; 2] && numbers == NEUTRAL) {
                (Unary::Silu, true) => Epilogue::SiluGated,
                (Unary::Gelu, true) => Epilogue::GeluGated,
                (Unary::Silu, false) if floor <= numbers[4] => Epilogue::ClampedGated,
                _ => return None,
            };
            let nodes = [&gate.nodes[..], &up.nodes, &[result]].concat();
            (self.can_interleave(first, other) && self.sole_user(up.last) == Some(result)).then_some(
                Activation { epilogue, clamp: Clamp { biases, numbers }, up: Some(other), result, nodes },
            )
        })
    }

    /// `cap(gate) * sigmoid(gate) * cap(up)`.
    fn match_capped(&self, first: NodeId, gemm: &FusedGemm) -> Option<Activation> {
        let graph = &self.graph;
        let product = |left, right| {
            let user = self.sole_user(left).filter(|&user| self.sole_user(right) == Some(user))?;
            (graph[user].op == Op::Binary(Binary::Mul)).then_some(user)
        };
        let cap_of =
            |id: NodeId| if let Op::Unary(Unary::Cap(cap)) = graph[id].op { Some(cap) } else { None };
        let [capped, sigmoid] = self.users[first.0][..] else { return None };
        let gate = product(capped, sigmoid).filter(|_| graph[sigmoid].op == Op::Unary(Unary::Sigmoid))?;
        gemm.nodes.iter().filter(|&&other| self.can_interleave(first, other)).find_map(|&other| {
            let up = self.sole_user(other)?;
            let (result, mut numbers) = (product(gate, up)?, NEUTRAL);
            (numbers[0], numbers[4]) = (cap_of(capped)?, cap_of(up)?);
            Some(Activation {
                epilogue: Epilogue::CappedGated,
                clamp: Clamp { biases: [None; 2], numbers },
                up: Some(other),
                result,
                nodes: vec![first, capped, sigmoid, gate, other, up, result],
            })
        })
    }

    fn can_interleave(&self, gate: NodeId, up: NodeId) -> bool {
        let [gates, ups] = [gate, up].map(|node| &self.graph[self.weight_of(node)]);
        gates.block_type == ups.block_type && gates.rows == ups.rows
    }

    /// `gelu(x + bias)`. Its kernels read a bias for each row of a whole tile.
    fn match_gelu(&self, first: NodeId) -> Option<Activation> {
        let (mut chain, shape) = (Chain::new(self, first), self.graph[first].shape);
        let is_dense = shape.heads == 1 && matches!(self.graph[first].op, Op::MatMul(_));
        let bias = chain.bias(None).filter(|_| is_dense && shape.dim.is_multiple_of(ROW_TILE))?;
        let epilogue = chain.unary(|function| match function {
            Unary::Gelu => Some(Epilogue::Gelu),
            Unary::GeluErf => Some(Epilogue::GeluErf),
            _ => None,
        })?;
        let clamp = Clamp { biases: [Some(bias), None], numbers: NEUTRAL };
        Some(Activation { epilogue, clamp, up: None, result: chain.last, nodes: chain.nodes })
    }

    fn match_squared_relu(&self, first: NodeId) -> Option<Activation> {
        let mut chain = Chain::new(self, first);
        chain.floor().filter(|&floor| floor == 0.0)?;
        let [result, again] = self.users[chain.last.0][..] else { return None };
        chain.nodes.push(result);
        (result == again && self.graph[result].op == Op::Binary(Binary::Mul)).then_some(Activation {
            epilogue: Epilogue::SquaredRelu,
            clamp: Clamp::default(),
            up: None,
            result,
            nodes: chain.nodes,
        })
    }
}
