// The tile scheduler of a persistent prefill kernel. A work tile is a query tile and a KV head. Tiles come
// longest first, and every other wave assigns them to the blocks in reverse order, which balances the load.
// If the last wave would leave blocks idle, they share its tiles' keys (split-KV).
#pragma once
#include "attention/prefill.cuh"

// Merging a split takes about as long as attending to 200 keys.
constexpr int MAX_SPLITS = 16, MIN_SPLIT_KEYS = 512;

// The keys of a work tile that a block attends to.
struct KvSplit {
  int begin, last;  // a multiple of KEYS, and the last position
  int index, count;
  int first_slot;  // of the tile's partial results
};

// The work tiles of the step.
template <int QUERIES> DEV int count_tiles(const Args& args) {
  return __shfl_sync(~0u, QueryTile<QUERIES>::count(args, args.min_rows), 0) * KV_HEADS;
}

// Calls visit(query tile, KV head, split) for the block's share of the `items` work tiles. Without room for
// partial results, nothing is split.
template <int QUERIES, class Visit> DEV void for_each_tile(const Args& args, int items, Visit visit) {
  const int blocks = gridDim.x;
  for (int first = 0, wave = 0; first < items; first += blocks, wave ^= 1, __syncwarp()) {
    const int slot = wave ? blocks - 1 - blockIdx.x : blockIdx.x;
    // The other waves skip the divisions, which would delay each of their tiles.
    const bool splits = args.partials && 2 * (items - first) <= blocks;
    int item = first + slot, index = 0, slots_per_item = 1;
    if (splits) {
      slots_per_item = min(blocks / (items - first), MAX_SPLITS);
      item = first + slot / slots_per_item, index = slot % slots_per_item;
    }
    if (item >= items) return;
    const QueryTile<QUERIES> tile(args, item / KV_HEADS, args.min_rows);
    const int begin = __shfl_sync(~0u, tile.first_key(args) / KEYS * KEYS, 0);
    KvSplit split{begin, __shfl_sync(~0u, tile.last_key(), 0), index, 1, slot - index};
    if (splits) {
      const int kv_tiles = (split.last - begin) / KEYS + 1;
      split.count = min(slots_per_item, max(kv_tiles * KEYS / MIN_SPLIT_KEYS, 1));
      if (index >= split.count) return;
      auto start_of = [&](int part) { return begin + kv_tiles * part / split.count * KEYS; };
      split.begin = start_of(index), split.last = min(start_of(index + 1) - 1, split.last);
    }
    visit(tile, item % KV_HEADS, split);
  }
}

// Stores a warp's part of a split. The warp that is the last to do so for its queries merges all parts into
// `softmax`, in a fixed order, and returns true.
template <class Softmax> DEV bool merge_splits(const Args& args, Softmax& softmax, const KvSplit& split) {
  constexpr int VECS = COLUMNS / 8;
  auto part = [&](int index) {
    return args.partials + (split.first_slot + index) * (VECS + 1) * THREADS + threadIdx.x;
  };
  float* acc = softmax.acc;
  UNROLL
  for (int i = 0; i < VECS; i++)
    __stcg(part(split.index) + i * THREADS, {acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]});
  __stcg(part(split.index) + VECS * THREADS,
         {softmax.row_maxes[0], softmax.row_maxes[1], softmax.row_sums[0], softmax.row_sums[1]});
  __threadfence();
  __syncwarp();
  u32* counter = args.flags + split.first_slot * (THREADS / 32) + threadIdx.x / 32;
  const u32 earlier = threadIdx.x % 32 ? 0 : atomicAdd(counter, 1);
  if (__shfl_sync(~0u, earlier, 0) + 1 < split.count) return false;
  __threadfence();
  if (threadIdx.x % 32 == 0) *counter = 0;

  float* row_maxes = softmax.row_maxes;
  for (int index = 0; index < split.count; index++) {
    const float4 stats = __ldcg(part(index) + VECS * THREADS);
    row_maxes[0] = fmaxf(row_maxes[0], stats.x), row_maxes[1] = fmaxf(row_maxes[1], stats.y);
  }
  softmax.row_sums[0] = softmax.row_sums[1] = 0;
  UNROLL
  for (int i = 0; i < 4 * VECS; i++) acc[i] = 0;
  NO_UNROLL
  for (int index = 0; index < split.count; index++) {
    const float4 stats = __ldcg(part(index) + VECS * THREADS);
    const float upper = fast_exp2(stats.x - row_maxes[0]), lower = fast_exp2(stats.y - row_maxes[1]);
    softmax.row_sums[0] += stats.z * upper, softmax.row_sums[1] += stats.w * lower;
    UNROLL
    for (int i = 0; i < VECS; i++) {
      const float4 values = __ldcg(part(index) + i * THREADS);
      acc[4 * i] += values.x * upper, acc[4 * i + 1] += values.y * upper;
      acc[4 * i + 2] += values.z * lower, acc[4 * i + 3] += values.w * lower;
    }
  }
  return true;
}
