//! Sizes the shaders in `vulkan/gemm`. Each segment is a dispatch of its own, with its own blocks.

use super::desc::{GemmDesc, SegmentDesc};
use crate::select::config::{Epilogue, KernelConfig, ProductConfig, ProductSegment, ProductShader};
use crate::select::selected::Selected;
use crate::select::target::{Shaders, Target};
use crate::select::tiles::{K_TILE, ROW_TILE};

/// The largest subgroup. Every block is whole subgroups.
const MIN_THREADS: usize = 64;
const MIN_GEMM_TOKENS: usize = 16;
const MIN_GEMM_ROWS: usize = MIN_THREADS / 2;
const MAX_GEMM_ROWS: usize = 128;

/// Beyond these, the GEMM is faster.
pub fn max_gemv_tokens(shaders: Shaders) -> usize {
    if shaders.matrix.is_some() { 4 } else { 8 }
}

/// `tokens` are those of a block.
pub fn gemv(desc: &GemmDesc, tokens: usize, target: &Target) -> Selected {
    /// What a multiprocessor holds at once, about.
    const RESIDENT_THREADS: usize = 1024;
    let batches = desc.tokens.div_ceil(tokens);
    let rows = batches * desc.heads * desc.matrices().map(|matrix| matrix.rows).sum::<usize>();
    let max_parts =
        (RESIDENT_THREADS * target.size.multiprocessors / rows).clamp(4, target.max_threads() / ROW_TILE);
    let segment = |segment: &SegmentDesc| {
        let k_step = K_TILE * segment.matrix.packed_k_tiles().min(2);
        let steps = K_TILE * desc.k_tiles / k_step;
        // The threads that share a row take equally many steps, as nearly as can be.
        let parts = steps.div_ceil(steps.div_ceil(max_parts));
        let parts = if parts > 2 { parts.next_multiple_of(4) } else { parts };
        let threads = (ROW_TILE * parts).max(MIN_THREADS);
        config(segment, threads, threads / parts, k_step)
    };
    select(ProductShader::Gemv, desc, desc.segments.iter().map(segment).collect(), tokens, batches)
}

/// The largest tile of tokens that still gives every multiprocessor a block.
pub fn tile_tokens(desc: &GemmDesc, target: &Target) -> usize {
    let largest = desc.tokens.next_power_of_two().clamp(MIN_GEMM_TOKENS, target.tuning.max_gemm_tokens);
    let fills = blocks(desc, desc.tokens.div_ceil(largest), MAX_GEMM_ROWS) >= target.size.multiprocessors;
    if fills { largest } else { largest.min(64) }
}

/// `rows` are the input's: the bucket's tokens, or the sorted slots of a grouped GEMM.
pub fn gemm(desc: &GemmDesc, tokens: usize, rows: usize, shaders: Shaders, target: &Target) -> Selected {
    // Sorting has turned a token's experts into rows of their own.
    let desc =
        &if desc.routed { GemmDesc { heads: 1, input_heads: 1, ..desc.clone() } } else { desc.clone() };
    let tiles = rows.div_ceil(tokens);
    // With matrices, small tiles mostly wait for their loads. Long steps keep more of those in flight.
    let has_long_steps = shaders.matrix.is_some() && !desc.routed;
    let (block_rows, loaders) = match has_long_steps && tokens <= MIN_GEMM_ROWS {
        true => (MIN_GEMM_ROWS, 4),
        false => (filling_rows(desc, tokens, tiles, target), 2),
    };
    // Sums in f16 last for a step, so its length must not depend on the tile, or results would on the batch.
    let staged_rows = if shaders.packed_halves {
        MAX_GEMM_ROWS + target.tuning.max_gemm_tokens
    } else {
        block_rows + tokens
    };
    let fits = |k_tiles: &usize| {
        desc.k_tiles.is_multiple_of(*k_tiles)
            && staged_rows * (2 * K_TILE * k_tiles + 16) <= target.size.shared_bytes
    };
    let most_k_tiles = if has_long_steps { loaders } else { 1 };
    let k_tiles = [4, 2, 1].into_iter().filter(|&count| count <= most_k_tiles).find(fits);
    let k_step = k_tiles.map_or(K_TILE / 2, |count| count * K_TILE);
    let segments =
        desc.segments.iter().map(|segment| config(segment, loaders * block_rows, block_rows, k_step));
    select(ProductShader::Gemm, desc, segments.collect(), tokens, tiles)
}

/// The largest block of rows that still gives every multiprocessor one.
fn filling_rows(desc: &GemmDesc, tokens: usize, token_tiles: usize, target: &Target) -> usize {
    let fewest = tokens.clamp(MIN_GEMM_ROWS, MAX_GEMM_ROWS);
    let mut sizes = [MAX_GEMM_ROWS, 64].into_iter().filter(|&size| size >= fewest);
    sizes.find(|&size| blocks(desc, token_tiles, size) >= target.size.multiprocessors).unwrap_or(fewest)
}

/// For a bucket of `capacity` tokens.
pub fn lora_up(segments: &[SegmentDesc], capacity: usize) -> Selected {
    const THREADS: usize = 128;
    let tokens = capacity.next_power_of_two().min(16);
    let segments = segments.iter().map(|segment| config(segment, THREADS, THREADS, K_TILE)).collect();
    let shader = ProductShader::LoraUp;
    let config = ProductConfig { shader, segments, tokens, heads: 1, input_heads: 1, routed: false };
    Selected::new(KernelConfig::Product(config), THREADS).grid([capacity.div_ceil(tokens), 1, 1])
}

fn blocks(desc: &GemmDesc, token_tiles: usize, block_rows: usize) -> usize {
    token_tiles * desc.heads * desc.matrices().map(|matrix| matrix.rows.div_ceil(block_rows)).sum::<usize>()
}

fn config(segment: &SegmentDesc, threads: usize, block_rows: usize, k_step: usize) -> ProductSegment {
    let SegmentDesc { matrix, epilogue, lora_rank } = *segment;
    // These epilogues fill their operand's last K tile with zeros.
    let is_padded = matches!(epilogue, Epilogue::Gelu | Epilogue::GeluErf);
    let blocks = matrix.rows.next_multiple_of(if is_padded { K_TILE } else { 1 }).div_ceil(block_rows);
    let (format, rows, columns) = (matrix.block_type, matrix.rows, K_TILE * matrix.k_tiles);
    ProductSegment { format, epilogue, rows, columns, lora_rank, threads, block_rows, blocks, k_step }
}

fn select(
    shader: ProductShader,
    &GemmDesc { heads, input_heads, routed, .. }: &GemmDesc,
    segments: Vec<ProductSegment>,
    tokens: usize,
    token_tiles: usize,
) -> Selected {
    let (threads, blocks) = (segments[0].threads, segments.iter().map(|segment| segment.blocks).max());
    let config = ProductConfig { shader, segments, tokens, heads, input_heads, routed };
    Selected::new(KernelConfig::Product(config), threads).grid([token_tiles, blocks.unwrap_or(1), heads])
}
