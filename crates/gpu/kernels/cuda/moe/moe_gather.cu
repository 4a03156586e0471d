// MoE permutation: copies each input row, and its scale, into the slots that moe_sort.cu assigned to it. The
// result is the input of a grouped GEMM.
//
// Grid:  one-dimensional, over the slots.
// Warps: one for each slot.
// Constants: COLUMNS (of one head, padded), TOP_K, INPUT_HEADS (1, or TOP_K if each chosen expert has its own
//   input).
#include "common/common.cuh"
#include "launch.h"

KERNEL(moe_gather, 1) {
  pdl_launch_dependents();
  pdl_wait(args.timestamp);
  const int slot = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int pair = slot < *args.live_slots ? args.slot_pairs[slot] : -1;
  if (pair < 0) return;
  const int row = pair / TOP_K, first = INPUT_HEADS == 1 ? 0 : pair % TOP_K * COLUMNS;
  uint4 vectors[ceil_div(COLUMNS, 256)];
  UNROLL
  for (int column = 0; column < COLUMNS; column += 256)
    if (column + 8 * lane < COLUMNS)
      vectors[column / 256] =
          *(const uint4*)args.input.at<INPUT_HEADS * COLUMNS>(row, first + column + 8 * lane);
  UNROLL
  for (int column = 0; column < COLUMNS; column += 256)
    if (column + 8 * lane < COLUMNS)
      *(uint4*)args.sorted.at<COLUMNS>(slot, column + 8 * lane) = vectors[column / 256];
  if (args.sorted.scales && !lane) args.sorted.scales[slot] = args.input.scales[row];
}
