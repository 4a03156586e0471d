//! The launches that only a training step has, apart from the backward passes of the token mixers.

use dacapo_graph::{NodeId, Result, Rows, Shape, Training, WeightId};

use super::context::Lowering;
use super::requirement::Requirement;
use crate::plan::argument::{Element, F32Rows, Operand, Output};
use crate::plan::launch::Launch;
use crate::plan::layout::{Matrix, ParameterLayout};
use crate::plan::out_prod::{Contraction, OutProdInput, Source};
use crate::plan::region::{Pointer, Region};
use crate::select::config::{LoraGradientConfig, LossConfig};
use crate::select::tiles::{K_TILE, ROW_TILE};
use crate::select::{Selected, lora, training, weights};

/// The rows that `out_prod` reads of one K tile at a time. An operand with such tiles keeps them contiguous.
const OUT_PROD_TILE: usize = 256;

impl Lowering<'_> {
    pub fn loss(&mut self, id: NodeId, cap: Option<f32>) -> Launch {
        self.stored.insert(id, F32Rows { first: self.of_chunk(Region::Logits.at(0)), stride: 1 });
        self.over_logits(training::loss, id, cap)
    }

    pub fn loss_gradient(&mut self, id: NodeId, cap: Option<f32>) -> Launch {
        let out = match self.fused.only_gemm(id) {
            Some(reader) => Output::Operand(self.operand_for(reader, true)),
            None => Output::F32(self.store(id).first),
        };
        let weights = self.of_chunk(ParameterLayout::new(self.graph).row_weights(self.context));
        self.over_logits(training::loss_gradient, id, cap)
            .reads("row_weights", Element::F32, weights)
            .argument("out", out)
            .moves(self.bytes_of(id) / 2)
    }

    fn over_logits(
        &mut self,
        select: fn(LossConfig, usize) -> Selected,
        id: NodeId,
        cap: Option<f32>,
    ) -> Launch {
        let logits = self.graph[id].inputs[0];
        let (rows, vocabulary) = (self.in_memory(logits), self.graph[logits].shape.dim);
        Launch::new(select(LossConfig { vocabulary, capped: cap.is_some() }, self.capacity(id)))
            .reads("live_rows", Element::I32, self.step.live_rows(Rows::Tokens))
            .reads("targets", Element::I32, self.of_chunk(ParameterLayout::new(self.graph).targets()))
            .writes("losses", Element::F32, self.of_chunk(Region::Logits.at(0)))
            .argument("logits", Some(rows))
            .argument("cap", cap.unwrap_or(0.0))
            .sizes(vocabulary.to_string())
            .moves(self.bytes_of(logits))
    }

    /// In a list with a word for each token, the first that is being lowered.
    fn of_chunk(&self, list: Pointer) -> Pointer {
        list.plus(4 * self.chunk.map_or(0, |chunk| chunk.first_row))
    }

    /// Adds to a parameter's gradient.
    pub fn out_prod(&mut self, id: NodeId, parameter: WeightId) -> Result<Launch> {
        let (inputs, weight) = (&self.graph[id].inputs, &self.graph[parameter]);
        let top_k = self.graph[inputs[1]].shape.heads;
        let pairs = inputs.get(2).map(|&experts| self.expert_pairs(experts, weight.groups));
        let [a, b] = [inputs[0], inputs[1]].map(|input| {
            let Shape { heads, dim: width } = self.graph[input].shape;
            // An operand has half the bytes, but is padded to whole K tiles.
            let source = match (self.saved_operands.get(&input).copied(), self.rows_of(input), pairs) {
                (operand, Some(rows), None) if operand.is_none() || width < K_TILE => rows.into(),
                (operand, _, pairs) => {
                    let operand = operand.unwrap_or_else(|| self.out_prod_operand(input));
                    pairs.map_or(Source::Operand(operand), |pairs| Source::Routed {
                        operand,
                        heads,
                        top_k,
                        pairs,
                    })
                }
            };
            OutProdInput { source, width, repeats: [1; 2] }
        });
        let (all_k, live_rows) = (self.capacity(id) * top_k, self.step.live_rows(Rows::Tokens));
        let out = ParameterLayout::new(self.graph).gradient(self.graph, parameter);
        let bytes = 2 * all_k * (weight.rows + weight.columns) + 8 * weight.len();
        if let Some(launch) = self.lora_gradient([a, b], [inputs[0], inputs[1]]) {
            return Ok(launch
                .reads("live_rows", Element::I32, live_rows)
                .writes("out", Element::F32, out)
                .moves(bytes));
        }
        let contraction = Contraction {
            a,
            b,
            k: all_k.div_ceil(weight.groups),
            live_k: Some(live_rows),
            batch: [weight.groups, 1],
            out,
            accumulate: true,
        };
        Ok(contraction.launch(self.target)?.moves(bytes))
    }

    /// The kernel for an operand and thin f32 rows, if the inputs are such.
    fn lora_gradient(&self, inputs: [OutProdInput<'_>; 2], nodes: [NodeId; 2]) -> Option<Launch> {
        let thin = usize::from(inputs[1].width < inputs[0].width);
        let (Source::Operand(wide), rows) = (inputs[1 - thin].source, self.rows_of(nodes[thin])?) else {
            return None;
        };
        let (width, rank) = (inputs[1 - thin].width, inputs[thin].width);
        let config = LoraGradientConfig { width, rank, rank_first: thin == 0 };
        (rank <= K_TILE && wide.tile >= lora::TOKENS).then(|| {
            Launch::new(lora::gradient(config, self.target))
                .argument("wide", Some(wide))
                .argument("thin", Some(rows))
                .sizes(format!("{width} x {rank}"))
        })
    }

    /// The product with a weight's transpose, as an OUT_PROD with the resident matrix.
    pub fn transposed_in_place(&mut self, id: NodeId, weight: WeightId) -> Result<Launch> {
        let (dy, matrix) = (self.graph[id].inputs[0], self.fused.weights.of_one(weight));
        let F32Rows { first, stride } = self.in_memory(dy);
        // A padding row could hold anything, and would then decide its tile's scale.
        let live_width = Some(self.step.live_rows(Rows::Tokens));
        let input = |source, width| OutProdInput { source, width, repeats: [1; 2] };
        let contraction = Contraction {
            a: input(Source::Resident { matrix, inner_batch: 1 }, self.graph[weight].columns),
            b: input(
                Source::Strided { first, is_f32: true, strides: [stride, 1, 0, 0], live_width },
                self.capacity(id),
            ),
            k: self.graph[weight].rows,
            live_k: None,
            batch: [1; 2],
            out: self.store(id).first,
            accumulate: false,
        };
        Ok(contraction.launch(self.target)?.moves(matrix.shape.group_bytes() + self.bytes_of(dy)))
    }

    /// Lists the pairs that each of `count` experts has in `choice`, once for all its OUT_PRODs.
    fn expert_pairs(&mut self, choice: NodeId, count: usize) -> Pointer {
        if let Some(&known) = self.expert_pairs.get(&choice) {
            return known;
        }
        let top_k = self.graph[choice].shape.dim;
        let pairs = self.buffer(4 * (count + 1 + self.capacity(choice) * top_k));
        let launch = Launch::new(training::expert_pairs(count, top_k))
            .argument("experts", Some(self.in_memory(choice)))
            .reads("live_rows", Element::I32, self.step.live_rows(Rows::Tokens))
            .writes("pairs", Element::I32, pairs)
            .sizes(count.to_string())
            .covers([Training::OUT_PROD])
            .moves(2 * self.bytes_of(choice));
        self.launches.push(launch);
        *self.expert_pairs.entry(choice).or_insert(pairs)
    }

    /// For a node that no GEMM has read.
    fn out_prod_operand(&mut self, node: NodeId) -> Operand {
        let shape = self.graph[node].shape;
        let width = shape.heads * shape.dim.next_multiple_of(K_TILE);
        let operand = self.operand(self.capacity(node), width, OUT_PROD_TILE, true);
        let mut requirements = vec![Requirement::Operand { node, shape, scaled: true, to: Some(operand) }];
        requirements.extend(self.sibling_gradients(node));
        self.materialize(Rows::Tokens, requirements);
        self.saved_operands.insert(node, operand);
        operand
    }

    /// A matrix's tiles and inverse scales. The transpose of a frozen weight is dequantized here, for one GEMM.
    pub fn matrix_pointers(&mut self, matrix: &Matrix) -> [Pointer; 2] {
        let Some(weight) = matrix.frozen_source(self.graph) else {
            return [matrix.tiles, matrix.inverse_scales];
        };
        if let Some(known) = self.chunk.and_then(|chunk| chunk.transpose) {
            return known;
        }
        let (source, to) = (self.fused.weights.of_one(weight), matrix.shape);
        let [tiles, inverse_scales] =
            [to.group_bytes(), 4 * ROW_TILE * to.row_tiles()].map(|bytes| self.buffer(to.groups * bytes));
        let launch = Launch::new(weights::transpose(source.shape, to))
            .reads("tiles", Element::U8, source.tiles)
            .reads("inverse_scales", Element::F32, source.inverse_scales)
            .argument("rows", source.shape.rows)
            .argument("columns", to.rows)
            .writes("to_tiles", Element::U8, tiles)
            .writes("to_inverse_scales", Element::F32, inverse_scales)
            .sizes(format!("{} {} x {}", source.shape.block_type, source.shape.rows, to.rows))
            .covers(["TRANSPOSE"])
            .moves(to.groups * (source.shape.group_bytes() + to.group_bytes()));
        self.launches.push(launch);
        self.chunk.iter_mut().for_each(|chunk| chunk.transpose = Some([tiles, inverse_scales]));
        [tiles, inverse_scales]
    }
}
