//! Sizes `gemm/gemv.cu`, which multiplies up to eight tokens at the speed of the memory bus.

use super::desc::GemmDesc;
use super::shaders;
use crate::select::config::{GemvConfig, KernelConfig};
use crate::select::selected::Selected;
use crate::select::target::Target;
use crate::select::tiles::{K_TILE, MatrixShape, ROW_TILE};

const WARPS: usize = 8;
pub const THREADS: usize = 32 * WARPS;
const MAX_TOKENS: usize = 8;
/// The most that a warp takes in one K step: four K tiles of Q6_K.
const MAX_STEP_BYTES: usize = 3360;
/// The members of the kernel's `Shared` that have a fixed size.
const FIXED_BYTES: usize = 1024;
/// The K tiles in the longest K step.
const MAX_K_STEP: usize = 4;

#[derive(Clone, Debug)]
pub struct GemvDesc {
    pub gemm: GemmDesc,
    /// The tokens that a block multiplies at once.
    pub tokens: usize,
    /// The scratch of the prologue, if there is one.
    pub prologue_bytes: Option<usize>,
}

/// Whether the input of `tokens` fits into shared memory beside the weights' pipeline, whole or in pieces.
pub(super) fn fits(desc: &GemmDesc, tokens: usize, target: &Target) -> bool {
    if let Some(shaders) = target.shaders() {
        return tokens <= shaders::max_gemv_tokens(shaders);
    }
    tokens <= MAX_TOKENS && Partition::new(desc, tokens, target).holds(desc, tokens, None, target)
}

/// The shared memory that a prologue may take, if one pays here.
pub fn prologue_room(desc: &GemmDesc, tokens: usize, target: &Target) -> Option<usize> {
    // Every block repeats the prologue for each of its tokens. A routed block has only one.
    let max_tokens = if desc.routed { 8 } else { 2 };
    let partition = Partition::new(desc, tokens, target);
    let room = partition.room(desc, target).checked_sub(desc.input_heads * head_bytes(desc, tokens));
    room.filter(|_| desc.tokens <= max_tokens && !partition.streams_input && target.shaders().is_none())
}

pub fn select(&GemvDesc { gemm: ref desc, tokens, prologue_bytes }: &GemvDesc, target: &Target) -> Selected {
    if target.shaders().is_some() {
        return shaders::gemv(desc, tokens, target);
    }
    let (partition, has_pipeline) = (Partition::new(desc, tokens, target), target.capabilities.async_copy);
    let taken = partition.reduction_bytes + partition.input_bytes(desc, tokens, prologue_bytes);
    let spare = if has_pipeline { shared_bytes(desc, target).saturating_sub(taken) } else { 0 };
    // A producer limits the bytes in flight by itself. Without one, they are all that the pipeline holds.
    let max_bytes = if target.capabilities.tma {
        usize::MAX
    } else {
        target.tuning.gemv_bytes_in_flight.max(2 * partition.round_bytes)
    };
    let pipeline_bytes = (spare.min(max_bytes) / 128 * 128).max(partition.round_bytes);
    let segments = desc.segments.iter().zip(&partition.blocks);
    let config = GemvConfig {
        segments: segments.map(|(segment, &blocks)| segment.config(k_step(segment.matrix), blocks)).collect(),
        k_tiles: desc.k_tiles,
        tokens,
        heads: desc.heads,
        input_heads: desc.input_heads,
        routed: desc.routed,
        experts: desc.groups(),
        prologue_floats: prologue_bytes.map(|bytes| bytes / 4),
        streams_input: partition.streams_input,
        pipeline_bytes,
        reduce_tiles: partition.reduce_tiles,
        reduce_buffers: partition.reduce_buffers,
    };
    Selected::new(KernelConfig::Gemv(config), THREADS)
        // Without TMA, each warp makes its own copies.
        .producer_warps(usize::from(target.capabilities.tma))
        .grid([partition.blocks.iter().sum(), desc.heads, desc.tokens.div_ceil(tokens)])
        .shared_bytes(taken + pipeline_bytes)
        .with_pdl_overlap(target)
}

/// Divides the SMs between two independent GEMVs, if they then end sooner than one after the other. Only under
/// PDL: elsewhere they are phases of one persistent kernel.
pub fn side_by_side(pair: [&GemvDesc; 2], target: &Target) -> Option<[Target; 2]> {
    /// What an SM multiplies in the time that a launch adds, at the least.
    const LAUNCH_BYTES: usize = 40 << 10;
    let load = |&GemvDesc { ref gemm, tokens, prologue_bytes }: &GemvDesc, multiprocessors: usize| {
        let target = target.with_multiprocessors(multiprocessors);
        let partition = Partition::new(gemm, tokens, &target);
        let blocks = partition.blocks.iter().sum::<usize>() * gemm.heads * gemm.tokens.div_ceil(tokens);
        let fits = blocks <= multiprocessors && partition.holds(gemm, tokens, prologue_bytes, &target);
        (fits && !partition.streams_input).then_some(partition.max_block_bytes)
    };
    let all = target.capabilities.pdl.then_some(target.size.multiprocessors)?;
    let in_turn = load(pair[0], all)? + LAUNCH_BYTES + load(pair[1], all)?;
    let splits =
        (1..all).filter_map(|first| Some((load(pair[0], first)?.max(load(pair[1], all - first)?), first)));
    let (_, first) = splits.min().filter(|&(together, _)| together < in_turn)?;
    Some([first, all - first].map(|count| target.with_multiprocessors(count)))
}

/// What each block keeps in flight, so that the blocks with work together saturate the bus.
pub fn bytes_in_flight(gemv: &Selected, target: &Target) -> usize {
    let busy = gemv.work_grid.iter().product::<usize>().min(target.size.multiprocessors);
    target.tuning.gemv_bytes_in_flight * target.size.multiprocessors / busy
}

/// The most shared memory that a block takes. Under PDL it leaves room for a block of the next launch. With many
/// tokens' input, half of an SM would starve a long GEMV's pipeline, so that leaves room only for attention.
fn shared_bytes(desc: &GemmDesc, target: &Target) -> usize {
    let is_long = !desc.routed && desc.tokens >= 4 && desc.weight_bytes() >= 8 << 20;
    let most = if target.capabilities.pdl && is_long { target.size.shared_bytes - (37 << 10) } else { 0 };
    most.max(target.decode_shared_bytes())
}

fn k_step(matrix: MatrixShape) -> usize {
    matrix.k_step([MAX_K_STEP, 3, 2], MAX_STEP_BYTES)
}

/// One head of the input, in f16.
fn head_bytes(desc: &GemmDesc, tokens: usize) -> usize {
    2 * tokens * desc.k_tiles * K_TILE
}

/// How the rows are divided among the blocks, and the shared memory that follows from that.
struct Partition {
    /// For each segment.
    blocks: Vec<usize>,
    /// The weights of the busiest block.
    max_block_bytes: usize,
    streams_input: bool,
    reduce_tiles: usize,
    reduce_buffers: usize,
    /// The partial sums and the fixed members.
    reduction_bytes: usize,
    /// One K step for each warp, or zero without a pipeline.
    round_bytes: usize,
}

impl Partition {
    fn new(desc: &GemmDesc, tokens: usize, target: &Target) -> Self {
        let max_blocks = (target.size.multiprocessors / (desc.heads * desc.tokens.div_ceil(tokens))).max(1);
        let blocks = balance(desc, max_blocks);
        let shares = desc
            .matrices()
            .zip(&blocks)
            .map(|(matrix, &blocks)| (matrix, matrix.row_tiles().div_ceil(blocks)));
        let row_tiles = shares.clone().map(|(_, row_tiles)| row_tiles).max().unwrap_or(1);
        let max_block_bytes =
            shares.map(|(matrix, tiles)| tiles * matrix.row_tile_bytes()).max().unwrap_or(0);
        let step_bytes =
            desc.matrices().map(|matrix| k_step(matrix) * matrix.k_tile_bytes()).max().unwrap_or(0);
        let with = |reduce_tiles: usize, streams_input| {
            let reduce_buffers = row_tiles.div_ceil(reduce_tiles).min(2);
            Self {
                blocks: blocks.clone(),
                max_block_bytes,
                streams_input,
                reduce_tiles,
                reduce_buffers,
                reduction_bytes: FIXED_BYTES + reduce_buffers * reduce_tiles * WARPS * tokens * 4 * ROW_TILE,
                round_bytes: if target.capabilities.async_copy { WARPS * step_bytes } else { 0 },
            }
        };
        // Partial sums take room from the pipeline, but with fewer than four tiles the warps synchronise too often.
        let resident = with(row_tiles.min((16 / tokens).clamp(4, WARPS)), false);
        // A streamed input passes once, so the sums of all row tiles have to be kept.
        let can_stream = target.capabilities.tma && !desc.routed && row_tiles <= WARPS;
        if can_stream && !resident.holds(desc, tokens, None, target) {
            with(row_tiles, true)
        } else {
            resident
        }
    }

    /// A prologue leaves all heads of the input in shared memory. Otherwise a block fetches only its own.
    fn input_bytes(&self, desc: &GemmDesc, tokens: usize, prologue_bytes: Option<usize>) -> usize {
        match prologue_bytes {
            Some(scratch) => scratch + desc.input_heads * head_bytes(desc, tokens),
            None if self.streams_input => 2 * WARPS * 2 * tokens * MAX_K_STEP * K_TILE,
            None => head_bytes(desc, tokens),
        }
    }

    fn holds(&self, desc: &GemmDesc, tokens: usize, prologue_bytes: Option<usize>, target: &Target) -> bool {
        self.input_bytes(desc, tokens, prologue_bytes) <= self.room(desc, target)
    }

    /// The shared memory that is left for the input and a prologue when the pipeline holds two rounds.
    fn room(&self, desc: &GemmDesc, target: &Target) -> usize {
        shared_bytes(desc, target).saturating_sub(self.reduction_bytes + 2 * self.round_bytes)
    }
}

/// Partitions the segments' rows over at most `max_blocks`, minimising the bytes of the busiest block.
fn balance(desc: &GemmDesc, max_blocks: usize) -> Vec<usize> {
    let blocks = |load: usize| {
        desc.matrices()
            .map(move |matrix| matrix.row_tiles().div_ceil((load / matrix.row_tile_bytes()).max(1)))
    };
    let (mut low, mut high) = (0, desc.matrices().map(MatrixShape::group_bytes).max().unwrap_or(0));
    while low < high {
        let load = low.midpoint(high);
        if blocks(load).sum::<usize>() <= max_blocks { high = load } else { low = load + 1 }
    }
    blocks(high).collect()
}
