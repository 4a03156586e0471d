//! Sizes the kernels for the thin matrices of LoRA adapters, which would leave a GEMM's tiles nearly empty.

use super::config::{KernelConfig, LoraDownConfig, LoraGradientConfig, LoraUpConfig};
use super::gemm::{SegmentDesc, shaders};
use super::selected::Selected;
use super::target::Target;
use super::tiles::{K_TILE, ROW_TILE};

const WARPS: usize = 8;
/// The tokens of one MMA. Training's kernels need an operand with tiles of at least so many.
pub const TOKENS: usize = 16;
/// `gemm/lora_up.cu` keeps a row tile in registers.
pub const MAX_UP_RANK: usize = 4 * K_TILE;

/// `gemm/lora_up.cu`, for a bucket of `capacity` tokens.
pub fn up(segments: &[SegmentDesc], capacity: usize, target: &Target) -> Selected {
    if target.shaders().is_some() {
        return shaders::lora_up(segments, capacity);
    }
    let tokens = capacity.next_power_of_two().clamp(TOKENS, 4 * TOKENS);
    let config = |segment: &SegmentDesc| {
        segment.config(segment.matrix.k_tiles, segment.matrix.row_tiles().div_ceil(WARPS))
    };
    let segments = Vec::from_iter(segments.iter().map(config));
    let work_tiles = segments.iter().map(|segment| segment.work_tiles).sum();
    let k_tiles = segments.iter().map(|segment| segment.k_step).max().unwrap_or(1);
    Selected::new(KernelConfig::LoraUp(LoraUpConfig { segments, tokens }), 32 * WARPS)
        .grid([work_tiles, capacity.div_ceil(tokens), 1])
        .shared_bytes(tokens * (4 + 2 * K_TILE * k_tiles + 16))
}

/// `train/lora_down.cu`, if the adapters' rows fit.
pub fn down(config: LoraDownConfig, capacity: usize) -> Option<Selected> {
    (config.adapters * config.rank.next_multiple_of(ROW_TILE) <= K_TILE).then(|| {
        Selected::new(KernelConfig::LoraDown(config), 32 * WARPS)
            .grid([capacity.div_ceil(TOKENS), 1, 1])
            .shared_bytes(WARPS * TOKENS * K_TILE * 4)
    })
}

/// `train/lora_gradient.cu`.
pub fn gradient(config: LoraGradientConfig, target: &Target) -> Selected {
    const WARP_BYTES: usize = 4 * ROW_TILE * (K_TILE + 1);
    let grid = [config.width.div_ceil(K_TILE), config.rank.div_ceil(ROW_TILE), 1];
    // An SM has registers for 16 warps, and all blocks should run at once.
    let is_alone = grid[0] * grid[1] <= target.size.multiprocessors;
    let warps =
        if is_alone && 2 * WARPS * WARP_BYTES <= target.size.shared_bytes { 2 * WARPS } else { WARPS };
    Selected::new(KernelConfig::LoraGradient(config), 32 * warps).grid(grid).shared_bytes(warps * WARP_BYTES)
}
