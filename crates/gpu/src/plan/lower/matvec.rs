//! Sizes `gemv.cu`.

use super::Lowering;
use super::materialize::Requirement;
use super::product::step_of;
use crate::plan::fusion::{FusedGemm, K_TILE};
use crate::plan::launch::Launch;
use crate::plan::weights::{Matrix, ROW_TILE};

const WARPS: usize = 8;
/// Tiles of more rows than this go to `matmul`.
const MOST_ROWS: usize = 8;
/// What a warp takes at a time: at most a tile of Q6_K.
const MOST_STEP_BYTES: usize = 3360;
/// The members of the kernel's `Shared` that do not grow.
const FIXED_BYTES: usize = 1024;
/// Requested and not yet received, for each multiprocessor. This much fills an H100's bus.
const FLIGHT_BYTES: usize = 42 << 10;

/// How a product is shared out.
struct Partition {
    /// Each part's step and number of blocks.
    segments: Vec<(usize, usize)>,
    grid: [usize; 3],
    /// The strips whose sums are added up together. While one set of those is, another fills.
    group: usize,
    sum_sets: usize,
    /// The shared memory that is neither ring, input nor a prologue's scratch.
    other_bytes: usize,
    /// A step for each warp, or none where there is no ring.
    round_bytes: usize,
}

fn step_chunks(matrix: &Matrix) -> usize {
    step_of(matrix, [4, 3, 2], MOST_STEP_BYTES)
}

impl Lowering<'_> {
    /// The shared memory that is left for the input and a prologue when the ring holds two rounds.
    fn matvec_room(&self, partition: &Partition) -> usize {
        self.target.half_shared_bytes().saturating_sub(partition.other_bytes + 2 * partition.round_bytes)
    }

    fn head_bytes(&self, product: &FusedGemm, tile: usize) -> usize {
        2 * tile * self.chunks(product) * K_TILE
    }

    pub(super) fn suits_matvec(&self, product: &FusedGemm, tile: usize) -> bool {
        tile <= MOST_ROWS
            && self.head_bytes(product, tile) <= self.matvec_room(&self.partition(product, tile))
    }

    pub(super) fn matvec(&mut self, product: &FusedGemm, tile: usize) -> Launch {
        let (rows, input_heads) = (product.rows, self.graph[product.input].shape.heads);
        let (partition, head_bytes) = (self.partition(product, tile), self.head_bytes(product, tile));
        let host =
            self.launch("gemv", 32 * WARPS, rows).producer_warps(usize::from(self.has_weight_pipeline()));

        // Every block repeats the prologue for each of its rows, which pays for very few only.
        let most_hosted = if product.experts.is_some() { 8 } else { 2 };
        let may_host = !self.operands.contains_key(&product.input) && self.bucket.rows(rows) <= most_hosted;
        let room = self.matvec_room(&partition).checked_sub(input_heads * head_bytes).filter(|_| may_host);
        let needs = product
            .experts
            .map(Requirement::F32Rows)
            .into_iter()
            .chain([self.input_need(product, None)])
            .collect();
        let (launch, input, scratch) = match room.and_then(|room| self.prologue(&host, rows, needs, room)) {
            Some((launch, scratch)) => (launch, None, scratch),
            None => (host, Some(self.input(product, tile)), 0),
        };
        let taken =
            partition.other_bytes + scratch + head_bytes * if input.is_none() { input_heads } else { 1 };
        let spare = if self.has_weight_pipeline() {
            self.target.half_shared_bytes().saturating_sub(taken)
        } else {
            0
        };
        let ring = (spare / 128 * 128).max(partition.round_bytes);
        let busy = partition.grid.iter().product::<usize>().min(self.target.multiprocessors);

        let launch = self
            .with_pdl_overlap(launch, partition.grid)
            .constant("TOKENS", tile)
            .constant("HEADS", self.heads(product))
            .constant("INPUT_HEADS", input_heads)
            .constant("ROUTED", product.experts.is_some())
            .constant("EXPERTS", self.fused.weights[product.segments[0].matrix].groups)
            .constant("HAS_PROLOGUE", input.is_none())
            .constant("SCRATCH_FLOATS", scratch / 4)
            .constant("PIPELINE_BYTES", ring)
            .constant("REDUCE_TILES", partition.group)
            .constant("REDUCE_BUFFERS", partition.sum_sets)
            .shared(taken + ring)
            .argument("bytes_in_flight", FLIGHT_BYTES * self.target.multiprocessors / busy)
            .field("PrefetchToken prefetch_token", self.prefetch_token())
            .pointer("const int* live_rows", self.step.live_rows(rows))
            .argument("input", input)
            .argument("experts", product.experts.and_then(|experts| self.values(experts)));
        self.segments(launch, product, &partition.segments)
    }

    /// To as few blocks as reach the smallest load that one wave allows.
    fn partition(&self, product: &FusedGemm, tile: usize) -> Partition {
        let (heads, tiles) = (self.heads(product), self.bucket.rows(product.rows).div_ceil(tile));
        let (matrices, most_blocks) =
            (self.matrices(product), (self.target.multiprocessors / (heads * tiles)).max(1));
        let largest = |of: fn(&Matrix) -> usize| matrices.clone().map(of).max().unwrap_or(0);
        let blocks = |load: usize| {
            matrices.clone().map(move |m| m.row_tiles().div_ceil((load / m.row_tile_bytes()).max(1)))
        };
        let (mut low, mut high) = (0, largest(Matrix::group_bytes));
        while low < high {
            let load = low.midpoint(high);
            if blocks(load).sum::<usize>() <= most_blocks { high = load } else { low = load + 1 }
        }
        let row_tiles =
            matrices.clone().zip(blocks(high)).map(|(matrix, blocks)| matrix.row_tiles().div_ceil(blocks));
        let row_tiles = row_tiles.max().unwrap_or(1);
        // Sums take room from the ring, but with fewer than four strips the warps meet too often.
        let group = row_tiles.min((16 / tile).clamp(4, WARPS));
        let sum_sets = row_tiles.div_ceil(group).min(2);
        let step_bytes = largest(|matrix| step_chunks(matrix) * matrix.k_tile_bytes());
        Partition {
            segments: matrices.clone().map(step_chunks).zip(blocks(high)).collect(),
            grid: [blocks(high).sum(), heads, tiles],
            group,
            sum_sets,
            other_bytes: FIXED_BYTES + sum_sets * group * WARPS * tile * 4 * ROW_TILE,
            round_bytes: if self.has_weight_pipeline() { WARPS * step_bytes } else { 0 },
        }
    }
}
