//! Sorts an MoE layer's tokens by expert, on the device, for the grouped GEMM.

use super::context::{Lowering, Routing};
use crate::plan::argument::{Element, Operand};
use crate::plan::fusion::FusedGemm;
use crate::plan::launch::Launch;
use crate::select::gemm::{GemmDesc, moe};
use crate::select::tiles::K_TILE;

impl Lowering<'_> {
    /// The GEMM's input with a row for each slot, in tiles of `tile`.
    pub fn sorted_input(&mut self, gemm: &FusedGemm, desc: &GemmDesc, tile: usize) -> (Operand, Routing) {
        // An operand that an earlier grouped GEMM wrote is sorted already.
        let is_sorted = self.operands.contains_key(&gemm.input);
        let input = self.gemm_input(gemm, 1);
        let routing = self.sort(gemm, desc, tile);
        (if is_sorted { input } else { self.gather(gemm, desc, input, routing, tile) }, routing)
    }

    fn sort(&mut self, gemm: &FusedGemm, desc: &GemmDesc, tile: usize) -> Routing {
        let choice = gemm.experts.expect("only routed GEMMs are grouped");
        if let Some(&routing) = self.routings.get(&choice) {
            return routing;
        }
        let slots = moe::max_slots(desc, tile);
        let [live_slots, tile_experts, slot_pairs] =
            [1, slots / tile, slots].map(|words| self.buffer(4 * words));
        let launch = Launch::new(moe::sort(desc, self.target))
            .argument("tile", tile)
            .argument("experts", self.rows_of(choice))
            .reads("live_rows", Element::I32, self.step.live_rows(gemm.rows))
            .writes("live_slots", Element::I32, live_slots)
            .writes("tile_experts", Element::I32, tile_experts)
            .writes("slot_pairs", Element::I32, slot_pairs)
            .sizes(desc.groups().to_string())
            .covers([self.graph[gemm.nodes[0]].op.name()])
            .moves(8 * desc.routed_pairs());
        self.launches.push(launch);
        *self.routings.entry(choice).or_insert(Routing { slots, live_slots, tile_experts, slot_pairs })
    }

    fn gather(
        &mut self,
        gemm: &FusedGemm,
        desc: &GemmDesc,
        input: Operand,
        routing: Routing,
        tile: usize,
    ) -> Operand {
        let columns = desc.k_tiles * K_TILE;
        let sorted = self.operand(routing.slots, columns, tile, input.scales.is_some());
        let launch = Launch::new(moe::gather(desc, routing.slots))
            .argument("input", Some(input))
            .argument("sorted", Some(sorted))
            .reads("live_slots", Element::I32, routing.live_slots)
            .reads("slot_pairs", Element::I32, routing.slot_pairs)
            .sizes(columns.to_string())
            .covers([self.graph[gemm.nodes[0]].op.name()])
            .moves(2 * columns * desc.routed_pairs());
        self.launches.push(launch);
        sorted
    }
}
