//! Sizes the kernels that only a training step has, attention's aside.

use dacapo_graph::{NodeId, Op, Result, Rows, Training, WeightId};

use super::Lowering;
use super::materialize::Requirement;
use crate::plan::fusion::{FusedGemm, K_TILE, Unit};
use crate::plan::launch::{Destination, F32Rows, Launch, Operand, Place, Pointer};
use crate::plan::out_prod::{Contraction, OutProdInput, Source};
use crate::plan::weights::{Contents, Matrix, ROW_TILE};
use crate::runtime::training::parameters::Parameters;

/// The rows that `out_prod` reads of one chunk at a time, which a tile of as many keeps together.
const OWN_TILE: usize = 256;

impl Lowering<'_> {
    pub(super) fn training(&mut self, id: NodeId, op: Training) -> Result<Launch> {
        match op {
            Training::Loss { cap } => {
                self.stored.insert(id, F32Rows { first: Place::Logits.at(0), stride: 1 });
                Ok(self.over_logits("loss", id, cap).shared(8 * 32))
            }
            Training::LossGradient { cap } => {
                let out = match self.fused.only_product(id) {
                    Some(reader) => Destination::Operand(self.operand_of(reader, true)),
                    None => Destination::F32Rows(self.store(id).first),
                };
                Ok(self
                    .over_logits("loss_gradient", id, cap)
                    .argument("out", out)
                    .covers([], self.bytes_of(id) / 2))
            }
            Training::OutProd(parameter) => self.out_prod(id, parameter),
            Training::AttentionGradient { cache, scale, cap } => {
                self.attention_gradient(id, cache, scale, cap)
            }
            Training::Transposed(_) => unreachable!("it is a product"),
        }
    }

    fn over_logits(&mut self, name: &'static str, id: NodeId, cap: Option<f32>) -> Launch {
        let logits = self.graph[id].inputs[0];
        let (values, tokens) = (self.in_memory(logits), self.graph[logits].shape.dim);
        Launch::new(name, (tokens / 8).next_power_of_two().clamp(32, 512))
            .constant("VOCABULARY", tokens)
            .constant("CAPPED", cap.is_some())
            .grid([self.capacity(id), 1, 1])
            .pointer("const int* live_rows", self.step.live_rows(Rows::Tokens))
            .pointer("const int* targets", Parameters::new(self.graph).targets())
            .pointer("float* losses", Place::Logits.at(0))
            .argument("logits", Some(values))
            .argument("cap", cap.unwrap_or(0.0))
            .sizes(tokens.to_string())
            .covers([], self.bytes_of(logits))
    }

    /// A node's rows, however they are aligned.
    pub(super) fn in_memory(&mut self, id: NodeId) -> F32Rows {
        if self.values(id).is_none() {
            self.materialize(Rows::Tokens, vec![Requirement::F32Rows(id)]);
        }
        self.values(id).expect("they were just supplied")
    }

    /// For a node that no product has read.
    fn as_operand(&mut self, node: NodeId) -> Operand {
        let shape = self.graph[node].shape;
        let operand = self.operand(self.capacity(node), shape.dim.next_multiple_of(K_TILE), OWN_TILE, true);
        let mut needs = vec![Requirement::Operand { node, shape, scaled: true, to: Some(operand) }];
        needs.extend(self.gradients_beside(node));
        self.materialize(Rows::Tokens, needs);
        self.written.insert(node, operand);
        operand
    }

    /// The operands of the next backward products, as far as the program that makes `node` can make them too.
    /// A gated activation and its two gradients then read their wide rows once.
    pub(super) fn gradients_beside(&mut self, node: NodeId) -> Vec<Requirement> {
        let (fused, graph) = (self.fused, self.graph);
        let is_waiting = |product: &&FusedGemm| {
            let first = product.nodes[0];
            matches!(graph[first].op, Op::Training(_))
                && !self.done[first.0]
                && !self.operands.contains_key(&product.input)
        };
        let is_ready = |product: &&FusedGemm| {
            product.input != node
                && graph[product.input].shape == graph[node].shape
                && self.is_elementwise(product.input)
        };
        let products = fused.units.iter().filter_map(|unit| match *unit {
            Unit::FusedGemm(index) => Some(&fused.products[index]),
            _ => None,
        });
        let ready: Vec<_> = products.filter(is_waiting).take_while(is_ready).collect();
        let need = |product: &FusedGemm| {
            let operand = self.operand_of(product, self.needs_scales(product.input));
            self.input_need(product, Some(operand))
        };
        ready.into_iter().map(need).collect()
    }

    /// Whether a node follows from what is in memory value by value, which takes a program no shared memory.
    fn is_elementwise(&self, id: NodeId) -> bool {
        let node = &self.graph[id];
        let follows = |&input: &NodeId| self.graph[input].shape == node.shape && self.is_elementwise(input);
        self.values(id).is_some()
            || (matches!(node.op, Op::Unary(_) | Op::Binary(_)) && node.inputs.iter().all(follows))
    }

    fn out_prod(&mut self, id: NodeId, parameter: WeightId) -> Result<Launch> {
        let (inputs, weight) = (&self.graph[id].inputs, &self.graph[parameter]);
        let [a, b] = [inputs[0], inputs[1]].map(|input| {
            let width = self.graph[input].shape.width();
            // An operand has half the bytes, but is padded to whole chunks.
            let source = match (self.written.get(&input), self.values(input)) {
                (operand, Some(values)) if operand.is_none() || width < K_TILE => values.into(),
                (Some(&operand), _) => Source::Operand(operand),
                (None, _) => Source::Operand(self.as_operand(input)),
            };
            OutProdInput { source, width, repeats: [1; 2] }
        });
        let contraction = Contraction {
            a,
            b,
            terms: self.capacity(id),
            live_k: Some(self.step.live_rows(Rows::Tokens)),
            entries: [1; 2],
            out: Parameters::new(self.graph).gradient(self.graph, parameter),
            adds: true,
        };
        let bytes = 2 * self.capacity(id) * (weight.rows + weight.columns) + 8 * weight.len();
        Ok(contraction.launch(self.target)?.covers([], bytes))
    }

    /// A matrix's tiles and unlifts. The transpose of a frozen weight is unpacked here, for one product.
    pub(super) fn placed(&mut self, matrix: &Matrix) -> [Pointer; 2] {
        const WIDE: usize = 256;
        let (Contents::Transposed(weight), false) = (&matrix.contents, matrix.is_resident(self.graph)) else {
            return [matrix.tiles, matrix.inverse_scales];
        };
        let is_source = |source: &&Matrix| source.contents == Contents::Stacked(vec![*weight]);
        let source = self.fused.weights.matrices.iter().find(is_source).expect("fusion placed it");
        let [tiles, inverse_scales] =
            [matrix.group_bytes(), 4 * ROW_TILE * matrix.row_tiles()].map(|bytes| self.buffer(bytes));
        let launch = Launch::new("transpose", 128)
            .alias("Format", source.format())
            .grid([matrix.rows.div_ceil(WIDE), matrix.chunks, 1])
            .shared(K_TILE * (2 * WIDE + 16))
            .pointer("const u8* tiles", source.tiles)
            .pointer("const float* inverse_scales", source.inverse_scales)
            .argument("rows", source.rows)
            .argument("columns", matrix.rows)
            .pointer("u8* to_tiles", tiles)
            .pointer("float* to_inverse_scales", inverse_scales)
            .sizes(format!("{} {} x {}", source.block_type, source.rows, matrix.rows))
            .covers(["TRANSPOSE"], source.group_bytes() + matrix.group_bytes());
        self.launches.push(launch);
        [tiles, inverse_scales]
    }
}
