//! Sizes `matvec.cu`.

use super::Lowering;
use super::product::step_of;
use super::supply::Need;
use crate::plan::fusion::{CHUNK, Product};
use crate::plan::launch::Launch;
use crate::plan::weights::{Matrix, STRIP};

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
struct Deal {
    /// Each part's step and number of blocks.
    parts: Vec<(usize, usize)>,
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
    fn matvec_room(&self, deal: &Deal) -> usize {
        self.target.half_shared_bytes().saturating_sub(deal.other_bytes + 2 * deal.round_bytes)
    }

    fn head_bytes(&self, product: &Product, tile: usize) -> usize {
        2 * tile * self.chunks(product) * CHUNK
    }

    pub(super) fn suits_matvec(&self, product: &Product, tile: usize) -> bool {
        tile <= MOST_ROWS && self.head_bytes(product, tile) <= self.matvec_room(&self.deal(product, tile))
    }

    pub(super) fn matvec(&mut self, product: &Product, tile: usize) -> Launch {
        let (rows, input_heads) = (product.rows, self.graph[product.input].shape.heads);
        let (deal, head_bytes) = (self.deal(product, tile), self.head_bytes(product, tile));
        let host = self.launch("matvec", 32 * WARPS, rows).helper_warps(usize::from(self.has_rings()));

        // Every block repeats the prologue for each of its rows, which pays for very few only.
        let most_hosted = if product.experts.is_some() { 8 } else { 2 };
        let may_host = !self.operands.contains_key(&product.input) && self.bucket.rows(rows) <= most_hosted;
        let room = self.matvec_room(&deal).checked_sub(input_heads * head_bytes).filter(|_| may_host);
        let needs =
            product.experts.map(Need::Values).into_iter().chain([self.input_need(product, None)]).collect();
        let (launch, input, scratch) = match room.and_then(|room| self.prologue(&host, rows, needs, room)) {
            Some((launch, scratch)) => (launch, None, scratch),
            None => (host, Some(self.input(product, tile)), 0),
        };
        let taken = deal.other_bytes + scratch + head_bytes * if input.is_none() { input_heads } else { 1 };
        let spare = if self.has_rings() { self.target.half_shared_bytes().saturating_sub(taken) } else { 0 };
        let ring = (spare / 128 * 128).max(deal.round_bytes);
        let busy = deal.grid.iter().product::<usize>().min(self.target.multiprocessors);

        let launch = self
            .in_relay(launch, deal.grid)
            .constant("TOKENS", tile)
            .constant("HEADS", self.heads(product))
            .constant("INPUT_HEADS", input_heads)
            .constant("ROUTED", product.experts.is_some())
            .constant("EXPERTS", self.fused.weights[product.parts[0].matrix].groups)
            .constant("HAS_PROLOGUE", input.is_none())
            .constant("SCRATCH_FLOATS", scratch / 4)
            .constant("RING_BYTES", ring)
            .constant("GROUP", deal.group)
            .constant("SUM_SETS", deal.sum_sets)
            .shared(taken + ring)
            .argument("flight_bytes", FLIGHT_BYTES * self.target.multiprocessors / busy)
            .field("Baton baton", self.baton())
            .pointer("const int* live_rows", self.step.live_rows(rows))
            .argument("input", input)
            .argument("experts", product.experts.and_then(|experts| self.values(experts)));
        self.parts(launch, product, &deal.parts)
    }

    /// To as few blocks as reach the smallest load that one wave allows.
    fn deal(&self, product: &Product, tile: usize) -> Deal {
        let (heads, tiles) = (self.heads(product), self.bucket.rows(product.rows).div_ceil(tile));
        let (matrices, most_blocks) =
            (self.matrices(product), (self.target.multiprocessors / (heads * tiles)).max(1));
        let largest = |of: fn(&Matrix) -> usize| matrices.clone().map(of).max().unwrap_or(0);
        let blocks =
            |load: usize| matrices.clone().map(move |m| m.strips().div_ceil((load / m.strip_bytes()).max(1)));
        let (mut low, mut high) = (0, largest(Matrix::group_bytes));
        while low < high {
            let load = low.midpoint(high);
            if blocks(load).sum::<usize>() <= most_blocks { high = load } else { low = load + 1 }
        }
        let strips =
            matrices.clone().zip(blocks(high)).map(|(matrix, blocks)| matrix.strips().div_ceil(blocks));
        let strips = strips.max().unwrap_or(1);
        // Sums take room from the ring, but with fewer than four strips the warps meet too often.
        let group = strips.min((16 / tile).clamp(4, WARPS));
        let sum_sets = strips.div_ceil(group).min(2);
        let step_bytes = largest(|matrix| step_chunks(matrix) * matrix.chunk_bytes());
        Deal {
            parts: matrices.clone().map(step_chunks).zip(blocks(high)).collect(),
            grid: [blocks(high).sum(), heads, tiles],
            group,
            sum_sets,
            other_bytes: FIXED_BYTES + sum_sets * group * WARPS * tile * 4 * STRIP,
            round_bytes: if self.has_rings() { WARPS * step_bytes } else { 0 },
        }
    }
}
