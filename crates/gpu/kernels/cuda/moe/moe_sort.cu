// MoE token sorting: a counting sort of the (row, chosen expert) pairs by expert. Each expert's slots are
// padded to whole tiles, so that every tile of the grouped GEMM has one expert. The order within an expert
// varies from run to run, but no result depends on it.
//
// Grid:  one block.
// Constants: EXPERTS, TOP_K.
#include "common/common.cuh"
#include "launch.h"

KERNEL(moe_sort, 1) {
  int* counts = (int*)shared_memory;
  int* starts = counts + EXPERTS;
  pdl_launch_dependents();
  const int pairs = *args.live_rows * TOP_K, tile = args.tile;
  auto expert_of = [&](int pair) { return int(args.experts.row(pair / TOP_K)[pair % TOP_K]); };
  auto padded = [&](int count) { return (count + tile - 1) & -tile; };

  // Count each expert's pairs.
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
  __syncthreads();
  pdl_wait(args.timestamp);
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) atomicAdd(counts + expert_of(pair), 1);
  __syncthreads();

  // Take the prefix sums, label each tile with its expert, and mark the padding slots with -1.
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
    int start = 0;
    for (int earlier = 0; earlier < expert; earlier++) start += padded(counts[earlier]);
    const int end = start + padded(counts[expert]);
    for (int slot = start; slot < end; slot += tile) args.tile_experts[slot / tile] = expert;
    for (int slot = start + counts[expert]; slot < end; slot++) args.slot_pairs[slot] = -1;
    starts[expert] = start;
    if (expert == EXPERTS - 1) *args.live_slots = end;
  }
  __syncthreads();

  // Scatter the pairs.
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS)
    args.slot_pairs[atomicAdd(starts + expert_of(pair), 1)] = pair;
}
