//! Prepares the LoRA adapters that a training step's GEMM adds to its segments.

use super::context::Lowering;
use super::requirement::Requirement;
use crate::plan::argument::{LoraData, Operand};
use crate::plan::fusion::{FusedGemm, Segment};
use crate::select::gemm::tiled;
use crate::select::tiles::K_TILE;

impl Lowering<'_> {
    /// Computes each segment's down projection as an operand with the tiles of the GEMM's `input`.
    pub fn loras(&mut self, gemm: &FusedGemm, input: Operand) -> Vec<Option<LoraData>> {
        let (fused, graph) = (self.fused, self.graph);
        if let Some(down) = gemm.lora_down.map(|index| &fused.gemms[index]) {
            let desc = self.gemm_desc(down);
            let launch =
                self.tiled_gemm(down, &desc, tiled::tiling(&desc, input.tile, self.target), input, None);
            self.launches.push(launch.covers(down.nodes.iter().map(|&node| graph[node].op.name())));
        }
        let mut requirements = Vec::new();
        let data = |segment: &Segment| {
            let (node, up) = segment.lora?;
            let down = self.operand(self.capacity(node), K_TILE, input.tile, true);
            requirements.push(Requirement::Operand {
                node,
                shape: graph[node].shape,
                scaled: true,
                to: Some(down),
            });
            Some(LoraData { up_tiles: fused.weights[up].tiles, down })
        };
        let loras = gemm.segments.iter().map(data).collect();
        self.materialize(gemm.rows, requirements);
        loras
    }
}
