//! Expert products. Routing stays on the device: a few rows read their experts' numbers there, and
//! many rows are sorted there.

use super::Lowering;
use super::matmul::Tiling;
use super::product::GemmKind;
use crate::plan::fusion::{FusedGemm, K_TILE};
use crate::plan::launch::{Launch, Operand, Pointer};

/// What `moe_sort.cu` leaves.
#[derive(Clone, Copy)]
pub struct Sorting {
    /// The most slots that any routing can take.
    pub slots: usize,
    pub live_slots: Pointer,
    pub tile_experts: Pointer,
    pub slot_pairs: Pointer,
}

impl Lowering<'_> {
    /// The experts, and the bucket's (row, chosen expert) pairs.
    fn experts_and_pairs(&self, product: &FusedGemm) -> (usize, usize) {
        (
            self.fused.weights[product.segments[0].matrix].groups,
            self.bucket.rows(product.rows) * self.heads(product),
        )
    }

    /// It depends on the routing alone, so that all products of one routing agree.
    pub(super) fn expert_method(&self, product: &FusedGemm) -> GemmKind {
        let (experts, pairs) = self.experts_and_pairs(product);
        // Until then few pairs share an expert, and sorting would save less than it costs.
        let are_few = 4 * pairs <= experts.max(32) || self.bucket.rows(product.rows) == 1;
        if are_few && !self.deterministic {
            return GemmKind::Gemv(1);
        }
        // A quarter above the mean keeps most experts within one tile.
        GemmKind::GroupedGemm(
            (pairs * 5).div_ceil(experts * 4).next_power_of_two().clamp(self.smallest_tile(), 128),
        )
    }

    pub(super) fn slots(&self, product: &FusedGemm, tile: usize) -> usize {
        let (experts, pairs) = self.experts_and_pairs(product);
        (pairs + experts.min(pairs) * (tile - 1)) / tile * tile
    }

    pub(super) fn sorted_matmul(&mut self, product: &FusedGemm, tile: usize) -> Launch {
        // An operand that an earlier expert product wrote is sorted already.
        let is_sorted = self.operands.contains_key(&product.input);
        let input = self.input(product, 1);
        let sorting = self.sort(product, tile);
        let input = if is_sorted { input } else { self.gather(product, input, sorting, tile) };
        self.matmul(product, Tiling { tokens: tile, max_splits: 1 }, input, Some(sorting))
    }

    fn sort(&mut self, product: &FusedGemm, tile: usize) -> Sorting {
        let choice = product.experts.expect("only expert products are sorted");
        if let Some(&sorting) = self.sortings.get(&choice) {
            return sorting;
        }
        let (slots, (experts, pairs)) = (self.slots(product, tile), self.experts_and_pairs(product));
        let [live_slots, tile_experts, slot_pairs] =
            [1, slots / tile, slots].map(|words| self.buffer(4 * words));
        let launch = Launch::new("moe_sort", 1024)
            .constant("EXPERTS", experts)
            .constant("TOP_K", self.heads(product))
            .shared(8 * experts)
            .argument("tile", tile)
            .argument("experts", self.values(choice))
            .pointer("const int* live_rows", self.step.live_rows(product.rows))
            .pointer("int* live_slots", live_slots)
            .pointer("int* tile_experts", tile_experts)
            .pointer("int* slot_pairs", slot_pairs)
            .sizes(experts.to_string());
        self.launches.push(launch.covers([self.graph[product.nodes[0]].op.name()], 8 * pairs));
        *self.sortings.entry(choice).or_insert(Sorting { slots, live_slots, tile_experts, slot_pairs })
    }

    fn gather(&mut self, product: &FusedGemm, input: Operand, sorting: Sorting, tile: usize) -> Operand {
        const WARPS: usize = 8;
        let (columns, (_, pairs)) = (self.chunks(product) * K_TILE, self.experts_and_pairs(product));
        let sorted = self.operand(sorting.slots, columns, tile, input.scales.is_some());
        let launch = Launch::new("moe_gather", 32 * WARPS)
            .constant("COLUMNS", columns)
            .constant("TOP_K", self.heads(product))
            .constant("INPUT_HEADS", self.graph[product.input].shape.heads)
            .grid([sorting.slots.div_ceil(WARPS), 1, 1])
            .argument("input", Some(input))
            .argument("sorted", Some(sorted))
            .pointer("const int* live_slots", sorting.live_slots)
            .pointer("const int* slot_pairs", sorting.slot_pairs)
            .sizes(columns.to_string());
        self.launches.push(launch.covers([self.graph[product.nodes[0]].op.name()], 2 * columns * pairs));
        sorted
    }
}
