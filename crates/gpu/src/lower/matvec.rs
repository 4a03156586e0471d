//! Sizes `matvec.cu`.

use super::Lowering;
use super::product::step_of;
use super::supply::Need;
use crate::fusion::{CHUNK, Product};
use crate::launch::Launch;
use crate::tune;
use crate::weights::STRIP;

fn warps() -> usize {
    tune("MV_WARPS", 8)
}
/// Tiles of more rows than this go to `matmul`.
const MOST_ROWS: usize = 4;
/// What a warp takes at a time: at most a tile of Q6_K.
const MOST_STEP_BYTES: usize = 3360;
/// The members of the kernel's `Shared` that do not grow.
const FIXED_BYTES: usize = 1024;

/// What the warps' sums of one strip take.
fn sum_bytes(tile: usize) -> usize {
    warps() * tile * 4 * STRIP
}

impl Lowering<'_> {
    /// The shared memory that is left for the input and a prologue when the ring holds two rounds.
    fn matvec_room(&self, product: &Product, tile: usize) -> usize {
        let sums = 2 * warps() / tile * sum_bytes(tile);
        self.target.half_shared_bytes().saturating_sub(FIXED_BYTES + sums + 2 * self.round_bytes(product))
    }

    /// A step for each warp.
    fn round_bytes(&self, product: &Product) -> usize {
        let step_bytes = |matrix| step_of(matrix, [4, 3, 2], MOST_STEP_BYTES) * matrix.chunk_bytes();
        warps() * self.matrices(product).map(step_bytes).max().unwrap_or(0)
    }

    fn head_bytes(&self, product: &Product, tile: usize) -> usize {
        2 * tile * self.chunks(product) * CHUNK
    }

    pub(super) fn suits_matvec(&self, product: &Product, tile: usize) -> bool {
        tile <= tune("MV_ROWS", MOST_ROWS)
            && self.head_bytes(product, tile) <= self.matvec_room(product, tile)
    }

    pub(super) fn matvec(&mut self, product: &Product, tile: usize) -> Launch {
        let (rows, heads, input_heads) =
            (product.rows, self.heads(product), self.graph[product.input].shape.heads);
        let (capacity, head_bytes) = (self.bucket.rows(rows), self.head_bytes(product, tile));
        let host = self.launch("matvec", 32 * warps(), rows).helper_warps(1);

        // Every block repeats the prologue for each of its rows, which pays for very few only.
        let may_host = !self.operands.contains_key(&product.input)
            && capacity <= if product.experts.is_some() { 8 } else { tune("MV_HOST", 2) };
        let room = self.matvec_room(product, tile).checked_sub(input_heads * head_bytes).filter(|_| may_host);
        let needs =
            product.experts.map(Need::Values).into_iter().chain([self.input_need(product, None)]).collect();
        let (launch, input, scratch) = match room.and_then(|room| self.prologue(&host, rows, needs, room)) {
            Some((launch, scratch)) => (launch, None, scratch),
            None => (host, Some(self.input(product, tile)), 0),
        };
        let tiles = capacity.div_ceil(tile);
        let dealt = self.deal(product, (self.target.multiprocessors / (heads * tiles)).max(1));
        let grid = [dealt.iter().map(|(_, shares)| shares).sum(), heads, tiles];
        let strips =
            self.matrices(product).zip(&dealt).map(|(matrix, (_, shares))| matrix.strips().div_ceil(*shares));
        let strips = strips.max().unwrap_or(1);
        // While one set of sums is being added up, the other fills.
        let group = strips.min(warps() / tile);
        let sum_sets = strips.div_ceil(group).min(2);
        let input_bytes = head_bytes * if input.is_none() { input_heads } else { 1 };
        let taken = FIXED_BYTES + scratch + input_bytes + sum_sets * group * sum_bytes(tile);
        let ring = (self.target.half_shared_bytes().saturating_sub(taken) / 128 * 128)
            .max(self.round_bytes(product));
        let busy = grid.iter().product::<usize>().min(self.target.multiprocessors);

        let launch = self
            .in_relay(launch, grid)
            .constant("TOKENS", tile)
            .constant("HEADS", heads)
            .constant("INPUT_HEADS", input_heads)
            .constant("ROUTED", product.experts.is_some())
            .constant("EXPERTS", self.matrices(product).map(|matrix| matrix.groups).max().unwrap_or(1))
            .constant("HAS_PROLOGUE", input.is_none())
            .constant("SCRATCH_FLOATS", scratch / 4)
            .constant("RING_BYTES", ring)
            .constant("PIECE_BYTES", tune("MV_PIECE", 12 << 10))
            .constant("GROUP", group)
            .constant("SUM_SETS", sum_sets)
            .shared(taken + ring)
            .argument("flight_bytes", (tune("MV_FLIGHT", 42) << 10) * self.target.multiprocessors / busy)
            .field("Baton baton", self.baton())
            .pointer("const int* live_rows", self.step.live_rows(rows))
            .argument("input", input)
            .argument("experts", product.experts.and_then(|experts| self.values(experts)));
        self.parts(launch, product, &dealt)
    }

    /// Each part's step and number of blocks: as few blocks as reach the smallest load that `most_blocks` allow.
    fn deal(&self, product: &Product, most_blocks: usize) -> Vec<(usize, usize)> {
        let matrices = self.matrices(product);
        let blocks =
            |load: usize| matrices.clone().map(move |m| m.strips().div_ceil((load / m.strip_bytes()).max(1)));
        let (mut low, mut high) = (0, matrices.clone().map(|matrix| matrix.group_bytes()).max().unwrap_or(0));
        while low < high {
            let load = low.midpoint(high);
            if blocks(load).sum::<usize>() <= most_blocks { high = load } else { low = load + 1 }
        }
        matrices.clone().map(|matrix| step_of(matrix, [4, 3, 2], MOST_STEP_BYTES)).zip(blocks(high)).collect()
    }
}
