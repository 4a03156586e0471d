//! The launches of LoRA adapters that no GEMM of a model's own computes.

use dacapo_graph::NodeId;

use super::context::Lowering;
use super::requirement::Requirement;
use crate::plan::argument::{Element, LoraData, Operand};
use crate::plan::fusion::{Clamp, FusedGemm, Segment, UpProjection};
use crate::plan::launch::Launch;
use crate::select::config::{Epilogue, LoraDownConfig};
use crate::select::gemm::{SegmentDesc, tiled};
use crate::select::lora;
use crate::select::tiles::K_TILE;

impl Lowering<'_> {
    /// In inference, the up projections beside `gemm`.
    pub fn up_projections(&mut self, gemm: &FusedGemm) -> Launch {
        let (graph, ups) = (self.graph, &gemm.up_projections);
        let scales_of = |up: &UpProjection| up.scaled.map(|product| graph[product].inputs[1]);
        // All layers have the same, so a step stores them once.
        let missing = ups.iter().filter_map(scales_of).filter(|&scales| self.rows_of(scales).is_none());
        self.materialize(gemm.rows, missing.map(Requirement::F32Rows).collect());

        let desc = |up: &UpProjection| SegmentDesc {
            matrix: self.fused.weights[up.matrix].shape,
            epilogue: Epilogue::Plain,
            lora_rank: graph[up.down].shape.dim,
        };
        let descs = Vec::from_iter(ups.iter().map(desc));
        let segment = |up: &UpProjection| {
            let (epilogue, clamp, results) = (Epilogue::Plain, Clamp::default(), vec![up.node]);
            self.segment_data(
                &Segment { matrix: up.matrix, epilogue, cap: 0.0, clamp, results, lora: None },
                1,
            )
        };
        let segments = ups.iter().map(segment).collect();
        let rows = Vec::from_iter(descs.iter().map(|desc| desc.matrix.rows.to_string()));
        Launch::new(lora::up(&descs, self.bucket.rows(gemm.rows), self.target))
            .reads("live_rows", Element::I32, self.step.live_rows(gemm.rows))
            .array("segments", segments)
            .array("inputs", ups.iter().map(|up| self.rows_of(up.down)).collect())
            .array("scales", ups.iter().map(|up| self.rows_of(scales_of(up)?)).collect())
            .sizes(format!("[{}] x {}", rows.join(" + "), descs[0].lora_rank))
            .moves(descs.iter().map(|desc| desc.matrix.group_bytes()).sum())
    }

    /// In training, computes each segment's down projection as an operand with the tiles of the GEMM's `input`.
    pub fn loras(&mut self, gemm: &FusedGemm, input: Operand) -> Vec<Option<LoraData>> {
        let (fused, graph) = (self.fused, self.graph);
        let mut operands = Vec::new();
        let data = |segment: &Segment| {
            let (node, up) = segment.lora?;
            let down = self.operand(self.capacity(node), K_TILE, input.tile, true);
            operands.push((node, down));
            Some(LoraData { up_tiles: fused.weights[up].tiles, down })
        };
        let loras = gemm.segments.iter().map(data).collect();
        if let Some(down) = gemm.lora_down.map(|index| &fused.gemms[index]) {
            let launch = self.lora_down(down, input, &mut operands).unwrap_or_else(|| {
                let desc = self.gemm_desc(down);
                self.tiled_gemm(down, &desc, tiled::tiling(&desc, input.tile, self.target), input, None)
            });
            self.launches.push(launch.covers(down.nodes.iter().map(|&node| graph[node].op.name())));
        }
        let requirement = |(node, operand): (NodeId, Operand)| Requirement::Operand {
            node,
            shape: graph[node].shape,
            scaled: true,
            to: Some(operand),
        };
        self.materialize(gemm.rows, operands.into_iter().map(requirement).collect());
        loras
    }

    /// The launch for down projections of one rank that are thin enough. It takes their `operands`, and fills them.
    fn lora_down(
        &mut self,
        down: &FusedGemm,
        input: Operand,
        operands: &mut Vec<(NodeId, Operand)>,
    ) -> Option<Launch> {
        let [segment @ Segment { results, .. }] = &down.segments[..] else { return None };
        let (rank, matrix) = (self.graph[results[0]].shape.dim, &self.fused.weights[segment.matrix]);
        let config = LoraDownConfig { k_tiles: matrix.shape.k_tiles, adapters: results.len(), rank };
        let is_regular = input.tile >= lora::TOKENS
            && results.iter().all(|&node| self.graph[node].shape.dim == rank)
            && results.iter().eq(operands.iter().map(|(node, _)| node));
        let selected = lora::down(config, self.capacity(results[0])).filter(|_| is_regular)?;
        let data = self.segment_data(segment, 1);
        let launch = Launch::new(selected)
            .reads("live_rows", Element::I32, self.step.live_rows(down.rows))
            .argument("input", Some(input))
            .reads("tiles", Element::U8, data.tiles)
            .reads("inverse_scales", Element::F32, data.inverse_scales)
            .argument("out", self.rows_of(results[0]))
            .array("operands", operands.drain(..).map(|(_, operand)| Some(operand)).collect())
            .sizes(format!("{} x {}", matrix.shape.rows, self.graph[down.input].shape.dim));
        Some(launch.moves(self.bytes_of(down.input) / 2))
    }
}
