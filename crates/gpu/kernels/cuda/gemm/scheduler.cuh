// How the persistent GEMM kernels divide their output tiles among the blocks. It needs GemmConfig's
// constants.
#pragma once

constexpr int WARPS = THREADS / 32;
constexpr int SPLIT_UNITS = K_TILES / SPLIT_GRANULE;  // Stream-K's units of work per output tile

// The tile scheduler: a hybrid of Stream-K and data-parallel tiles. If max_splits > 1 and the last wave would
// be partly empty, its tiles and those of one full wave are split along K into equal ranges of units, one
// range for each block. The remaining tiles are assigned whole. Producers and consumers each step through
// their own copy. With ALIGNED_SPLITS only the last wave's tiles are split, so that blocks stay in step along
// K.
struct TileScheduler {
  int token_tiles, tiles, split_tiles, split_blocks, unit, end_unit, next_whole_tile;
  int tile = 0, first_k_tile = 0, end_k_tile = 0;

  DEV TileScheduler(int token_tiles, int max_splits)
      : token_tiles(token_tiles), tiles(token_tiles * HEADS * Segments::WORK_TILES) {
    const int blocks = gridDim.x, last_wave = tiles % blocks;
    split_tiles = max_splits > 1 && last_wave ? min(tiles, last_wave + (ALIGNED_SPLITS ? 0 : blocks)) : 0;
    split_blocks = max(1, min(blocks, split_tiles * max_splits));
    unit = first_unit(blockIdx.x);
    end_unit = first_unit(blockIdx.x + 1);
    next_whole_tile = split_tiles + blockIdx.x;
  }
  // A copy that derives its constants again, so that they need no registers until then.
  DEV TileScheduler rederived(int max_splits) const {
    u32 count = token_tiles;
    fence_register(count);
    TileScheduler copy(count, max_splits);
    copy.unit = unit, copy.next_whole_tile = next_whole_tile;
    copy.tile = tile, copy.first_k_tile = first_k_tile, copy.end_k_tile = end_k_tile;
    return copy;
  }
  DEV int first_unit(int block) const {
    return min(block, split_blocks) * split_tiles * SPLIT_UNITS / split_blocks;
  }
  // Moves to the block's next output tile and K range. Returns false when none is left.
  DEV bool next() {
    if (unit < end_unit) {
      const int first = unit % SPLIT_UNITS, end = min(SPLIT_UNITS, first + end_unit - unit);
      tile = unit / SPLIT_UNITS;
      first_k_tile = first * SPLIT_GRANULE, end_k_tile = end * SPLIT_GRANULE;
      unit += end - first;
    } else {
      tile = next_whole_tile, first_k_tile = 0, end_k_tile = K_TILES, next_whole_tile += gridDim.x;
    }
    return tile < tiles;
  }
  // Consecutive tiles share the larger operand: the input in a grouped GEMM, and otherwise the weights.
  DEV int token_tile() const { return ROUTED ? tile / Segments::WORK_TILES : tile % token_tiles; }
  DEV int work_tile() const { return (ROUTED ? tile : tile / token_tiles) % Segments::WORK_TILES; }
  DEV int head() const { return HEADS == 1 ? 0 : tile / token_tiles / Segments::WORK_TILES; }
  // The index of the weight matrix: an expert or a head.
  DEV int matrix(const Args& args) const { return ROUTED ? args.tile_experts[token_tile()] : head(); }
};

// The Stream-K fix-up. A split tile is owned by the block that has the start of its K range. Later blocks
// store their partial sums, and the owner adds them in a fixed order. Those blocks compute their part before
// anything else, so the owner never waits long. Returns whether this block is the owner.
template <int SUMS>
DEV bool stream_k_fixup(const Args& args, const TileScheduler& scheduler, float (&acc)[SUMS], int warp,
                        int lane) {
  const int slot = blockIdx.x * WARPS + warp;
  float4* partials = args.partials + slot * SUMS * 8 + lane;
  if (scheduler.first_k_tile > 0) {
    UNROLL
    for (int i = 0; i < SUMS; i += 4)
      __stcg(partials + 8 * i, float4{acc[i], acc[i + 1], acc[i + 2], acc[i + 3]});
    __syncwarp();
    if (!lane) set_flag(args.flags + slot);
    return false;
  }
  if (scheduler.end_k_tile == K_TILES) return true;
  const bool is_peer = scheduler.first_unit(blockIdx.x + 1 + lane) < (scheduler.tile + 1) * SPLIT_UNITS;
  u32* flag = args.flags + slot + (1 + lane) * WARPS;
  for (bool waiting = is_peer; __ballot_sync(~0u, waiting);) waiting = waiting && !is_flag_set(flag);
  if (is_peer) *flag = 0;
  __syncwarp();
  for (int peers = __popc(__ballot_sync(~0u, is_peer)); peers > 0; peers--) {
    partials += WARPS * SUMS * 8;
    UNROLL
    for (int i = 0; i < SUMS; i += 4) {
      const float4 partial = __ldcg(partials + 8 * i);
      acc[i] += partial.x, acc[i + 1] += partial.y, acc[i + 2] += partial.z, acc[i + 3] += partial.w;
    }
  }
  return true;
}
