//! Sizes `gemm/gemm.cu` and `gemm/gemm_multistage.cu`: persistent, pipelined GEMMs whose last wave can be split
//! along K (Stream-K).

use super::desc::{GemmDesc, SegmentDesc};
use super::shaders;
use crate::select::config::{GemmConfig, GemmKernel, KernelConfig, Pipeline, SegmentConfig};
use crate::select::selected::Selected;
use crate::select::target::{Cycles, MatrixUnit, Target};
use crate::select::tiles::{K_TILE, MatrixShape, ROW_TILE};

/// The consumer warps.
const WARPS: usize = 8;
/// With fewer tokens, the weights' bandwidth is the limit, and the warp-specialized kernel streams them better.
const MIN_MULTISTAGE_TOKENS: usize = 64;
/// As many as the K tiles in the usual K step, so that each one's stage is a constant. A stage is one K tile: two are
/// no faster on an H100, and make the compiler spill.
const MULTISTAGE_STAGES: usize = 4;
const MAX_STAGES: usize = 16;
const BARRIER_BYTES: usize = 2 * 16 * MAX_STAGES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    pub kernel: GemmKernel,
    /// The tokens in a tile.
    pub tokens: usize,
    /// The most blocks that Stream-K may split one tile over.
    pub max_splits: usize,
}

/// The input as it lies in memory.
#[derive(Clone, Copy)]
pub struct InputLayout {
    /// The bucket's tokens, or the sorted slots of a grouped GEMM.
    pub rows: usize,
    /// The rows that are interleaved. It is a multiple of the GEMM's own tile.
    pub tile: usize,
    pub scaled: bool,
}

/// The tiling with the shortest estimated time for a full bucket, with at most `max_tokens` in a tile.
pub fn tiling(desc: &GemmDesc, max_tokens: usize, target: &Target) -> Tiling {
    if target.shaders().is_some() {
        let tokens = shaders::tile_tokens(desc, target);
        return Tiling { kernel: GemmKernel::WarpSpecialized, tokens, max_splits: 1 };
    }
    let largest =
        desc.tokens.next_power_of_two().clamp(target.capabilities.matrix_unit.min_tokens(), max_tokens);
    let sizes =
        [256, 128, 64, 32, 16, 8].into_iter().filter(|size| (largest.min(32)..=largest).contains(size));
    let mut candidates = Vec::new();
    for tokens in sizes {
        for (kernel, k_tile) in kernels(desc, tokens, target) {
            let segments = segments(desc, kernel, target);
            let limit = if desc.deterministic { 1 } else { (desc.k_tiles / split_granule(&segments)).max(1) };
            let last_wave = tiles(desc, &segments, tokens) % target.size.multiprocessors;
            let room = target.size.multiprocessors / last_wave.max(1);
            let limit = if aligns_splits(desc, target) { limit.min(room) } else { limit };
            for max_splits in [1, 2, 3, 4, 6, 8, 12, 16].into_iter().filter(|&splits| splits <= limit) {
                let tiling = Tiling { kernel, tokens, max_splits };
                candidates.push((
                    estimate_cycles(desc, tiles(desc, &segments, tokens), tiling, k_tile, target),
                    tiling,
                ));
            }
        }
    }
    candidates
        .into_iter()
        .min_by_key(|&(cycles, _)| cycles)
        .expect("the largest tile is always a candidate")
        .1
}

/// A grouped GEMM has tiles enough to fill the GPU, so it takes the larger ones and no splits.
pub fn grouped_tiling(desc: &GemmDesc, tokens: usize, target: &Target) -> Tiling {
    let kernel =
        kernels(desc, tokens, target).last().map_or(GemmKernel::WarpSpecialized, |(kernel, _)| kernel);
    Tiling { kernel, tokens, max_splits: 1 }
}

/// The kernels that can run tiles of `tokens`, each with the cost of a K tile.
fn kernels(
    desc: &GemmDesc,
    tokens: usize,
    target: &Target,
) -> impl Iterator<Item = (GemmKernel, Cycles)> + use<> {
    let costs = target.tuning.gemm_costs;
    let multistage = costs.multistage_k_tile.filter(|_| tokens >= MIN_MULTISTAGE_TOKENS && !desc.training);
    [(GemmKernel::WarpSpecialized, costs.k_tile)]
        .into_iter()
        .chain(multistage.map(|cost| (GemmKernel::Multistage, cost)))
}

fn estimate_cycles(desc: &GemmDesc, tiles: usize, tiling: Tiling, k_tile: Cycles, target: &Target) -> usize {
    let Tiling { kernel, tokens, max_splits } = tiling;
    let (costs, sms) = (target.tuning.gemm_costs, target.size.multiprocessors);
    let token_tiles = desc.tokens.div_ceil(tokens);
    let busy = sms.min(tiles * max_splits);
    // Tiles of tokens that share their weights find them in L2.
    let tile_bytes = desc.matrices().map(|matrix| busy_warps(desc, matrix) * matrix.k_tile_bytes());
    let weight_bytes = kernel.warp_row_tiles() * tile_bytes.max().unwrap_or(0);
    let fetch = weight_bytes * busy / (costs.bytes_per_cycle * sms * token_tiles);
    let k_tile = k_tile.at(tokens).max(costs.min_k_tile).max(fetch);
    // What follows the main loop grows with a warp's accumulators.
    let columns = kernel.warp_row_tiles() * tokens;
    let epilogue = costs.epilogue.at(columns);
    if max_splits == 1 {
        return tiles.div_ceil(sms) * (desc.k_tiles * k_tile + epilogue);
    }
    let (k_tiles, splits) = match aligns_splits(desc, target) {
        true => (tiles / sms * desc.k_tiles + desc.k_tiles.div_ceil(max_splits), max_splits),
        false => ((tiles * desc.k_tiles).div_ceil(busy), busy.div_ceil(tiles)),
    };
    let fixup = costs.fixup.at(columns) + splits * costs.fixup_per_split.at(columns);
    k_tiles * k_tile + tiles.div_ceil(busy) * epilogue + fixup
}

/// Blocks at different places along K share their operands only if L2 holds all of them. Training's F16 transposes
/// are too large for that.
fn aligns_splits(desc: &GemmDesc, target: &Target) -> bool {
    let input_bytes = 2 * desc.tokens * desc.k_tiles * K_TILE;
    desc.training && !desc.routed && desc.weight_bytes() + input_bytes > target.size.l2_bytes
}

fn tiles(desc: &GemmDesc, segments: &[SegmentConfig], tokens: usize) -> usize {
    desc.tokens.div_ceil(tokens) * desc.heads * work_tiles(segments)
}

/// A routed `desc` gives the grouped GEMM.
pub fn select(desc: &GemmDesc, tiling: Tiling, input: InputLayout, target: &Target) -> Selected {
    let Tiling { kernel, tokens, max_splits } = tiling;
    if let Some(shaders) = target.shaders() {
        return shaders::gemm(desc, tokens, input.rows, shaders, target);
    }
    let segments = segments(desc, kernel, target);
    let [weight_pipeline, input_pipeline] = match kernel {
        GemmKernel::WarpSpecialized => pipelines(desc, &segments, tokens, target),
        GemmKernel::Multistage => [
            Pipeline { stages: 0, stage_bytes: 0 },
            Pipeline { stages: MULTISTAGE_STAGES, stage_bytes: 2 * K_TILE * tokens },
        ],
    };
    // Sorting has turned a token's experts into rows of their own.
    let heads = if desc.routed { 1 } else { desc.heads };
    let tiles = input.rows.div_ceil(tokens) * heads * work_tiles(&segments);
    let blocks = target.size.multiprocessors.min(tiles * max_splits);
    let producer_warps = match kernel {
        GemmKernel::Multistage => 0,
        // Large wgmma tiles take the producers' registers, and only a whole warpgroup can give those up.
        GemmKernel::WarpSpecialized
            if target.capabilities.matrix_unit == MatrixUnit::Wgmma && tokens >= 128 =>
        {
            4
        }
        GemmKernel::WarpSpecialized => 1 + usize::from(target.capabilities.async_copy),
    };
    let config = GemmConfig {
        kernel,
        k_tiles: desc.k_tiles,
        tokens,
        input_tile_ratio: input.tile / tokens,
        heads,
        routed: desc.routed,
        mutable_weights: desc.training,
        scaled: input.scaled,
        // Deterministic results must not depend on the kernel, and only this one has f16 sums.
        f16_sums: target.capabilities.fast_f16_sums
            && kernel == GemmKernel::Multistage
            && !desc.deterministic,
        split_granule: split_granule(&segments),
        aligned_splits: aligns_splits(desc, target),
        weight_pipeline,
        input_pipeline,
        segments,
    };
    Selected::new(KernelConfig::Gemm(config), 32 * WARPS)
        .producer_warps(producer_warps)
        .grid([blocks, 1, 1])
        .shared_bytes(weight_pipeline.bytes() + input_pipeline.bytes() + BARRIER_BYTES)
        .workspace_bytes(if max_splits > 1 {
            blocks * kernel.warp_row_tiles() * partial_bytes(tokens)
        } else {
            0
        })
}

/// The largest Stream-K workspace that any GEMM asks for.
pub fn max_workspace_bytes(target: &Target) -> usize {
    let row_tiles = 1 + usize::from(target.tuning.gemm_costs.multistage_k_tile.is_some());
    target.size.multiprocessors * row_tiles * partial_bytes(target.tuning.max_gemm_tokens)
}

/// A block's accumulators for one row tile of each warp.
fn partial_bytes(tokens: usize) -> usize {
    4 * WARPS * ROW_TILE * tokens
}

fn pipeline_room(target: &Target) -> usize {
    target.size.shared_bytes - BARRIER_BYTES
}

fn segments(desc: &GemmDesc, kernel: GemmKernel, target: &Target) -> Vec<SegmentConfig> {
    let config = |segment: &SegmentDesc| {
        let matrix = segment.matrix;
        let (row_tiles, max_step_bytes) = match kernel {
            GemmKernel::WarpSpecialized => {
                let warps = busy_warps(desc, matrix);
                (warps, pipeline_room(target) / (4 * warps))
            }
            GemmKernel::Multistage => (WARPS * kernel.warp_row_tiles(), usize::MAX),
        };
        // Even steps come first, because they keep a tensor-core instruction in flight throughout.
        segment.config(matrix.k_step([4, 2, 3], max_step_bytes), matrix.row_tiles().div_ceil(row_tiles))
    };
    desc.segments.iter().map(config).collect()
}

/// With few tokens a tile's time follows its bytes. So a few rows of floats beside quantized ones, such as an adapter's
/// or a router's, get tiles of fewer rows, or all would wait for them.
fn busy_warps(desc: &GemmDesc, matrix: MatrixShape) -> usize {
    let main = desc.matrices().max_by_key(|matrix| matrix.rows).expect("a GEMM has a matrix");
    let is_heavy = matrix.block_type.block_len() == 1 && desc.tokens <= MIN_MULTISTAGE_TOKENS;
    if is_heavy { (WARPS * main.k_tile_bytes() / matrix.k_tile_bytes()).clamp(1, WARPS) } else { WARPS }
}

/// Along the weights' rows, over all segments.
fn work_tiles(segments: &[SegmentConfig]) -> usize {
    segments.iter().map(|segment| segment.work_tiles).sum()
}

/// The least common multiple of the segments' K steps.
fn split_granule(segments: &[SegmentConfig]) -> usize {
    let is_common = |tiles: &usize| segments.iter().all(|segment| tiles.is_multiple_of(segment.k_step));
    (1..=12).find(is_common).expect("K steps are at most four")
}

/// Divides shared memory so that the weights' pipeline and the input's reach about equally far ahead.
fn pipelines(desc: &GemmDesc, segments: &[SegmentConfig], tokens: usize, target: &Target) -> [Pipeline; 2] {
    let room = pipeline_room(target);
    let step_bytes = desc
        .matrices()
        .zip(segments)
        .map(|(matrix, segment)| busy_warps(desc, matrix) * segment.k_step * matrix.k_tile_bytes());
    let weight_stage = if target.capabilities.async_copy { step_bytes.max().unwrap_or(0) } else { 0 };
    let input_k_tile = 2 * K_TILE * tokens;
    let input_step = segments.iter().map(|segment| segment.k_step).max().unwrap_or(1) * input_k_tile;
    // A stage of the input is a whole K step if three of those fit, and otherwise one K tile.
    let holds_step = input_step <= 16 << 10 && 2 * weight_stage + 3 * input_step <= room;
    let input_stage = if holds_step { input_step } else { input_k_tile };
    let weight_stages = ((room - input_stage) / (weight_stage + input_step)).clamp(2, MAX_STAGES);
    let weights = Pipeline { stages: weight_stages, stage_bytes: weight_stage };
    let input_stages = ((room - weights.bytes()) / input_stage).min(MAX_STAGES);
    [weights, Pipeline { stages: input_stages, stage_bytes: input_stage }]
}
