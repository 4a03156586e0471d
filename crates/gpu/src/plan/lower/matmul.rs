//! Sizes `gemm.cu`.

use super::Lowering;
use super::experts::Sorting;
use super::product::step_of;
use crate::plan::fusion::{FusedGemm, K_TILE};
use crate::plan::launch::{Launch, Operand, Place};
use crate::plan::weights::ROW_TILE;

/// The warps that multiply, a strip each.
const WARPS: usize = 8;
const MOST_STAGES: usize = 16;
const BARRIER_BYTES: usize = 2 * 16 * MOST_STAGES;

#[derive(Clone, Copy)]
pub struct Tiling {
    /// Input rows in a tile.
    pub tokens: usize,
    /// The most blocks that may share one tile's columns.
    pub max_splits: usize,
}

impl Lowering<'_> {
    pub(super) fn largest_tile(&self) -> usize {
        if self.target.hopper { 256 } else { 128 }
    }

    /// The columns of one matrix instruction.
    pub(super) fn smallest_tile(&self) -> usize {
        if self.target.is_amd() { 16 } else { 8 }
    }

    fn matmul_room(&self) -> usize {
        self.target.shared_bytes - BARRIER_BYTES
    }

    /// Each part's step and number of tiles along its rows. Even steps keep a product in flight throughout.
    fn steps_and_tiles(&self, product: &FusedGemm) -> Vec<(usize, usize)> {
        let most_bytes = self.matmul_room() / (4 * WARPS);
        self.matrices(product)
            .map(|matrix| (step_of(matrix, [4, 2, 3], most_bytes), matrix.row_tiles().div_ceil(WARPS)))
            .collect()
    }

    /// The tiling with the shortest estimated time for a full bucket, of at most `most_tokens`.
    pub(super) fn tiling(&self, product: &FusedGemm, most_tokens: usize) -> Tiling {
        let (capacity, chunks, blocks) =
            (self.bucket.rows(product.rows), self.chunks(product), self.target.multiprocessors);
        let largest = capacity.next_power_of_two().clamp(self.smallest_tile(), most_tokens);
        let k_tile_bytes = self.matrices(product).map(|matrix| matrix.k_tile_bytes()).max().unwrap_or(0);
        let dealt = self.steps_and_tiles(product);
        // In clock cycles: measured on an H100, and for AMD reckoned from WMMA's 32 and gfx1151's bus.
        let (per_token, per_chunk, bytes_per_cycle) =
            if self.target.is_amd() { (32, 400, 2) } else { (4, 60, 13) };
        let estimate = |&Tiling { tokens, max_splits }: &Tiling| {
            let tiles = capacity.div_ceil(tokens)
                * self.heads(product)
                * dealt.iter().map(|(_, tiles)| tiles).sum::<usize>();
            let busy = blocks.min(tiles * max_splits);
            let fetching =
                WARPS * k_tile_bytes * busy / (bytes_per_cycle * blocks * capacity.div_ceil(tokens));
            let (chunk, epilogue) =
                ((per_token * tokens + per_chunk).max(260).max(fetching), 600 + 12 * tokens);
            let whole = tiles.div_ceil(blocks) * (chunks * chunk + epilogue);
            let joining = (1500 + 12 * tokens) + busy.div_ceil(tiles) * (500 + 8 * tokens);
            let cut = (tiles * chunks).div_ceil(busy) * chunk + tiles.div_ceil(busy) * epilogue + joining;
            match max_splits {
                1 => whole,
                _ if max_splits > chunks / unit_of(&dealt) => usize::MAX,
                _ => cut,
            }
        };
        let tokens = [256, 128, 64, 32, 16, 8]
            .into_iter()
            .filter(|tokens| (largest.min(32)..=largest).contains(tokens));
        let cuts: &[usize] = if self.deterministic { &[1] } else { &[1, 2, 3, 4, 6, 8, 12, 16] };
        let tilings =
            tokens.flat_map(|tokens| cuts.iter().map(move |&max_splits| Tiling { tokens, max_splits }));
        tilings.min_by_key(estimate).expect("the largest tile is always among them")
    }

    pub(super) fn matmul(
        &mut self,
        product: &FusedGemm,
        tiling: Tiling,
        input: Operand,
        sorting: Option<Sorting>,
    ) -> Launch {
        let Tiling { tokens, max_splits } = tiling;
        let (dealt, room) = (self.steps_and_tiles(product), self.matmul_room());
        let step_bytes =
            self.matrices(product).zip(&dealt).map(|(matrix, (step, _))| step * matrix.k_tile_bytes());
        let weight_stage = if self.has_weight_pipeline() { WARPS * step_bytes.max().unwrap_or(0) } else { 0 };
        let step_input = dealt.iter().map(|&(step, _)| step).max().unwrap_or(1) * 2 * K_TILE * tokens;
        // Both rings reach about equally far ahead. The input's stages are whole steps while three of those fit.
        let input_stage = if step_input <= 16 << 10 && 2 * weight_stage + 3 * step_input <= room {
            step_input
        } else {
            2 * K_TILE * tokens
        };
        let weight_stages = ((room - input_stage) / (weight_stage + step_input)).clamp(2, MOST_STAGES);
        let input_stages = ((room - weight_stages * weight_stage) / input_stage).min(MOST_STAGES);

        let heads = if sorting.is_some() { 1 } else { self.heads(product) };
        let rows = sorting.map_or(self.bucket.rows(product.rows), |sorting| sorting.slots);
        let tiles = rows.div_ceil(tokens) * heads * dealt.iter().map(|(_, tiles)| tiles).sum::<usize>();
        let blocks = self.target.multiprocessors.min(tiles * max_splits);
        let partials = (max_splits > 1).then(|| self.buffer(4 * blocks * WARPS * ROW_TILE * tokens));
        let feeders =
            if self.target.hopper && tokens >= 128 { 4 } else { 1 + usize::from(self.has_weight_pipeline()) };
        let launch = Launch::new("gemm", 32 * WARPS)
            .producer_warps(feeders)
            .constant("TOKENS", tokens)
            .constant("INPUT_TILE_RATIO", input.tile / tokens)
            .constant("HEADS", heads)
            .constant("ROUTED", sorting.is_some())
            .constant("MUTABLE_WEIGHTS", self.fused.is_training())
            .constant("SCALED", input.scales.is_some())
            .constant("SPLIT_GRANULE", unit_of(&dealt))
            .constant("WEIGHT_STAGES", weight_stages)
            .constant("WEIGHT_STAGE_BYTES", weight_stage)
            .constant("INPUT_STAGES", input_stages)
            .constant("INPUT_STAGE_BYTES", input_stage)
            .grid([blocks, 1, 1])
            .shared(weight_stages * weight_stage + input_stages * input_stage + BARRIER_BYTES)
            .argument("input", Some(input))
            .argument("max_splits", max_splits)
            .pointer("float4* partials", partials)
            .pointer("u32* flags", Place::Flags.at(0))
            .pointer(
                "const int* live_rows",
                sorting.map_or(self.step.live_rows(product.rows), |sorting| sorting.live_slots),
            )
            .pointer("const int* tile_experts", sorting.map(|sorting| sorting.tile_experts))
            .pointer("const int* scatter", sorting.map(|sorting| sorting.slot_pairs));
        self.segments(launch, product, &dealt)
    }
}

/// The fewest chunks that are whole steps of every part.
fn unit_of(dealt: &[(usize, usize)]) -> usize {
    (1..=12).find(|unit| dealt.iter().all(|(step, _)| unit % step == 0)).expect("steps are at most four")
}
