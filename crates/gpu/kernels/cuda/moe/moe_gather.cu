// Copies an operand's rows into the slots that sort_experts gave them. A warp for each slot.
#include "common/common.cuh"
#include "launch.h"

KERNEL(moe_gather, 1) {
  launch_next();
  pdl_wait(args.timestamp);
  const int slot = blockIdx.x * (THREADS / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int pair = slot < *args.live_slots ? args.slot_pairs[slot] : -1;
  if (pair < 0) return;
  const int row = pair / TOP_K, first = INPUT_HEADS == 1 ? 0 : pair % TOP_K * COLUMNS;
  uint4 units[ceil_div(COLUMNS, 256)];
  UNROLL for (int column = 0; column < COLUMNS; column += 256)
    if (column + 8 * lane < COLUMNS) units[column / 256] = *(const uint4*)args.input.at<INPUT_HEADS * COLUMNS>(row, first + column + 8 * lane);
  UNROLL for (int column = 0; column < COLUMNS; column += 256)
    if (column + 8 * lane < COLUMNS) *(uint4*)args.sorted.at<COLUMNS>(slot, column + 8 * lane) = units[column / 256];
  if (args.sorted.scales && !lane) args.sorted.scales[slot] = args.input.scales[row];
}
