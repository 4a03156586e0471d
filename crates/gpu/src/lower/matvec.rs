//! Sizes `matvec.cu`.

use super::Lowering;
use super::product::step_of;
use super::supply::Need;
use crate::fusion::{CHUNK, Product};
use crate::launch::Launch;
use crate::tune;

fn warps() -> usize {
    tune("MV_WARPS", 8)
}
/// Tiles of more rows than this go to `matmul`.
const MOST_ROWS: usize = 4;
/// The largest copy: a tile of Q6_K.
const MOST_STEP_BYTES: usize = 3360;
/// The members of the kernel's `Shared` that do not grow.
fn fixed_bytes() -> usize {
    warps() * (512 + 128) + 128 + 16
}

impl Lowering<'_> {
    /// The shared memory that is left for the input and a prologue when each ring has two slots.
    fn matvec_room(&self, product: &Product) -> usize {
        self.target.half_shared_bytes().saturating_sub(fixed_bytes() + 2 * warps() * self.slot_bytes(product))
    }

    fn slot_bytes(&self, product: &Product) -> usize {
        let step_bytes = self
            .matrices(product)
            .map(|matrix| step_of(matrix, [4, 3, 2], MOST_STEP_BYTES) * matrix.chunk_bytes());
        step_bytes.max().unwrap_or(0)
    }

    fn head_bytes(&self, product: &Product, tile: usize) -> usize {
        2 * tile * self.chunks(product) * CHUNK
    }

    pub(super) fn suits_matvec(&self, product: &Product, tile: usize) -> bool {
        tile <= tune("MV_ROWS", MOST_ROWS) && self.head_bytes(product, tile) <= self.matvec_room(product)
    }

    pub(super) fn matvec(&mut self, product: &Product, tile: usize) -> Launch {
        let (rows, heads, input_heads) =
            (product.rows, self.heads(product), self.graph[product.input].shape.heads);
        let (capacity, head_bytes) = (self.bucket.rows(rows), self.head_bytes(product, tile));
        let host = self.launch("matvec", 32 * warps(), rows);

        // Every block repeats the prologue for each of its rows, which pays for very few only.
        let may_host = !self.operands.contains_key(&product.input)
            && capacity <= if product.experts.is_some() { 8 } else { tune("MV_HOST", 2) };
        let room = self.matvec_room(product).checked_sub(input_heads * head_bytes).filter(|_| may_host);
        let needs =
            product.experts.map(Need::Values).into_iter().chain([self.input_need(product, None)]).collect();
        let (launch, input, scratch) = match room.and_then(|room| self.prologue(&host, rows, needs, room)) {
            Some((launch, scratch)) => (launch, None, scratch),
            None => (host, Some(self.input(product, tile)), 0),
        };
        let taken = fixed_bytes() + scratch + head_bytes * if input.is_none() { input_heads } else { 1 };

        let tiles = capacity.div_ceil(tile);
        let dealt =
            self.deal(product, (self.target.multiprocessors * tune("MV_WAVES", 1) / (heads * tiles)).max(1));
        let block_steps = self
            .matrices(product)
            .zip(&dealt)
            .map(|(m, (step, shares))| m.strips().div_ceil(*shares) * m.chunks / step);
        let slot_bytes = self.slot_bytes(product);
        let fitting = (tune("MV_SMEM", self.target.half_shared_bytes() >> 10) << 10).saturating_sub(taken)
            / (warps() * slot_bytes);
        let slots = fitting.clamp(2, 16).min(block_steps.max().unwrap_or(1).div_ceil(warps()));

        let launch = launch
            .constant("TOKENS", tile)
            .constant("HEADS", heads)
            .constant("INPUT_HEADS", input_heads)
            .constant("ROUTED", product.experts.is_some())
            .constant("HAS_PROLOGUE", input.is_none())
            .constant("SCRATCH_FLOATS", scratch / 4)
            .constant("RING_SLOTS", slots)
            .constant("SLOT_BYTES", slot_bytes)
            .grid([dealt.iter().map(|(_, shares)| shares).sum(), heads, tiles])
            .shared((taken + warps() * slots * slot_bytes).max(tune("MV_MIN_SMEM", 0) << 10))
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
