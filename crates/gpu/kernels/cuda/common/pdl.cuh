// Keeps memory busy across the short kernels of a decoding step.
//
// Each such kernel has one block for each SM, and that block takes half of it. So the next kernel's
// blocks move in one to an SM as those of the last but one leave, and can fetch weights while they wait.
// Blocks without work only hold their place, or two with work would end up sharing an SM.
#pragma once
#include "common/common.cuh"

// A grid that is laid out in a line, and padded.
struct LinearGrid {
  alignas(8) int x;
  alignas(8) int y;
  alignas(8) int z;
  DEV int block_x() const { return blockIdx.x % x; }
  DEV int block_y() const { return blockIdx.x / x % y; }
  DEV int block_z() const { return blockIdx.x / x / y; }
  DEV bool is_padding() const { return block_z() >= z; }
};

// A block starts to fetch once the same block of the product before it has asked for its last weights,
// which are more urgent. This guards no data, so a stale or lost baton only costs a head start.
struct PrefetchToken {
  volatile int* holders;
  alignas(8) int turn;

  DEV volatile int& holder() const { return holders[blockIdx.x % 256 * 8]; }
  // Gives up when the barrier says that the block has nothing left to wait for.
  DEV void take(u32 too_late) const {
    while (HAS_PDL && turn && holder() != turn && !has_passed(too_late, 0)) {}
    __syncwarp();
  }
  DEV void pass() const { holder() = turn + 1; }
};
