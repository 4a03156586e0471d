//! Chooses a product's kernel, and says what both kernels need to know of its parts.

use dacapo_graph::{Binary, NodeId, Op};

use super::Lowering;
use super::materialize::Requirement;
use super::matmul::Tiling;
use crate::plan::fusion::{Epilogue, FusedGemm, K_TILE, Segment};
use crate::plan::launch::{Argument, Destination, Launch, Operand, Word};
use crate::plan::weights::{Matrix, ROW_TILE};

#[derive(Clone, Copy)]
pub enum GemmKind {
    /// `matvec`, over tiles of this many rows.
    Gemv(usize),
    Gemm(Tiling),
    /// `matmul`, over rows that are sorted by expert into tiles of this many.
    GroupedGemm(usize),
}

impl<'a> Lowering<'a> {
    pub(super) fn product(&mut self, product: &FusedGemm) -> Launch {
        let launch = match self.method(product) {
            GemmKind::Gemv(tile) => self.matvec(product, tile),
            GemmKind::Gemm(tiling) => {
                let input = self.input(product, tiling.tokens);
                let adapters = self.adapters(product, input);
                self.matmul(product, tiling, input, None).arguments(adapters)
            }
            GemmKind::GroupedGemm(tile) => self.sorted_matmul(product, tile),
        };
        self.described(launch, product)
    }

    pub(super) fn described(&self, launch: Launch, product: &FusedGemm) -> Launch {
        let matrices: Vec<_> = self.matrices(product).collect();
        let sizes: Vec<_> =
            matrices.iter().map(|matrix| format!("{} {}", matrix.block_type, matrix.rows)).collect();
        let groups =
            if matrices[0].groups > 1 { format!("{} x ", matrices[0].groups) } else { String::new() };
        let read = (self.bucket.rows(product.rows) * self.heads(product)).min(matrices[0].groups);
        let bytes = read * matrices.iter().map(|matrix| matrix.group_bytes()).sum::<usize>();
        launch
            .sizes(format!("{groups}[{}] x {}", sizes.join(" + "), self.graph[product.input].shape.dim))
            .covers([], bytes)
    }

    fn method(&self, product: &FusedGemm) -> GemmKind {
        let capacity = self.bucket.rows(product.rows);
        if product.experts.is_some() {
            self.expert_method(product)
        } else if !self.deterministic
            && !self.fused.is_training()
            && self.suits_matvec(product, capacity.next_power_of_two())
        {
            GemmKind::Gemv(capacity.next_power_of_two())
        } else {
            GemmKind::Gemm(self.tiling(product, self.largest_tile()))
        }
    }

    /// Whether weights pass through shared memory. On AMD's GPUs they go straight to registers.
    pub(super) fn has_weight_pipeline(&self) -> bool {
        !self.target.is_amd()
    }

    pub(super) fn matrices<'p>(
        &self,
        product: &'p FusedGemm,
    ) -> impl Iterator<Item = &'a Matrix> + Clone + use<'a, 'p> {
        let weights = &self.fused.weights;
        product.segments.iter().map(move |part| &weights[part.matrix])
    }

    /// The heads of each result: one, or one for each head's matrix, or one for each chosen expert.
    pub(super) fn heads(&self, product: &FusedGemm) -> usize {
        self.graph[product.nodes[0]].shape.heads
    }

    pub(super) fn chunks(&self, product: &FusedGemm) -> usize {
        self.graph[product.input].shape.dim.div_ceil(K_TILE)
    }

    /// Whether a node's rows need scales of their own to be sure of fitting f16. A norm's do not.
    pub(super) fn needs_scales(&self, id: NodeId) -> bool {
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

    pub(super) fn input_need(&self, product: &FusedGemm, to: Option<Operand>) -> Requirement {
        let node = product.input;
        Requirement::Operand { node, shape: self.graph[node].shape, scaled: self.needs_scales(node), to }
    }

    /// The product's input in global memory, in tiles of `tile` rows, with its experts chosen.
    pub(super) fn input(&mut self, product: &FusedGemm, tile: usize) -> Operand {
        let mut needs: Vec<_> = product.experts.map(Requirement::F32Rows).into_iter().collect();
        let operand = self.operands.get(&product.input).copied().unwrap_or_else(|| {
            let width = self.graph[product.input].shape.heads * self.chunks(product) * K_TILE;
            let operand =
                self.operand(self.bucket.rows(product.rows), width, tile, self.needs_scales(product.input));
            needs.push(self.input_need(product, Some(operand)));
            if self.fused.is_training() {
                needs.extend(self.gradients_beside(product.input));
            }
            operand
        });
        self.materialize(product.rows, needs);
        self.written.insert(product.input, operand);
        operand
    }

    /// The operand of `reader`, for the launch in the making to write.
    pub(super) fn operand_of(&mut self, reader: &FusedGemm, scaled: bool) -> Operand {
        let (shape, capacity) = (self.graph[reader.input].shape, self.bucket.rows(reader.rows));
        let operand = match self.method(reader) {
            GemmKind::Gemv(tile) | GemmKind::Gemm(Tiling { tokens: tile, .. }) => {
                self.operand(capacity, shape.width().next_multiple_of(K_TILE), tile, scaled)
            }
            GemmKind::GroupedGemm(tile) => self.operand(self.slots(reader, tile), shape.dim, tile, scaled),
        };
        self.operands.insert(reader.input, operand);
        operand
    }

    /// Declares `Parts` and `parts`, given each part's step and shares.
    pub(super) fn segments(
        &mut self,
        launch: Launch,
        product: &FusedGemm,
        dealt: &[(usize, usize)],
    ) -> Launch {
        let (mut types, mut words) = (Vec::new(), Vec::new());
        for ((part, matrix), (step, shares)) in product.segments.iter().zip(self.matrices(product)).zip(dealt)
        {
            let (epilogue, cap) = match part.epilogue {
                Epilogue::Capped(cap) => ("Capped".into(), cap),
                epilogue => (format!("{epilogue:?}"), 0.0),
            };
            let rank = part.adapter.map_or(0, |(narrow, _)| self.graph[narrow].shape.dim);
            let (index, format, rows) = (types.len(), matrix.format(), matrix.rows);
            types.push(format!("Segment<{index}, {format}, {epilogue}, {rows}, {step}, {shares}, {rank}>"));
            words.extend(self.placed(matrix).map(Word::Pointer));
            words.extend(self.destination(part, self.heads(product) * matrix.rows).words());
            words.extend(cap.words());
        }
        launch
            .alias("Segments", format_args!("SegmentList<{}>", types.join(", ")))
            .constant("K_TILES", self.chunks(product))
            .field(format_args!("SegmentData segments[{}]", types.len()), words)
    }

    fn destination(&mut self, part: &Segment, width: usize) -> Destination {
        if matches!(part.epilogue, Epilogue::SiluGated | Epilogue::GeluGated) {
            let reader =
                self.fused.sole_reader(part.results[0]).expect("fusion gates only what one product reads");
            return Destination::Operand(self.operand_of(reader, false));
        }
        let all = self.room_for(part.results[0], width);
        let mut start = 0;
        for &result in &part.results {
            self.stored.insert(result, all.skip(start));
            start += self.graph[result].shape.dim.next_multiple_of(ROW_TILE);
        }
        Destination::F32Rows(all.first)
    }
}

/// The first of `steps` chunks that divides a strip and is at most `most_bytes`, or else one tile.
pub fn step_of(matrix: &Matrix, steps: [usize; 3], most_bytes: usize) -> usize {
    let fits = |step: &usize| {
        step.is_multiple_of(matrix.tile_chunks())
            && matrix.chunks.is_multiple_of(*step)
            && step * matrix.k_tile_bytes() <= most_bytes
    };
    steps.into_iter().find(fits).unwrap_or(matrix.tile_chunks())
}
