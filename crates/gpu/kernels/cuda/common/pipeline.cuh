// Stages of shared memory that some warps fill and others drain, each with a barrier for either event.
// A Ring is one party's place in them.
#pragma once
#include "common/common.cuh"

template <int STAGES> struct Ring {
  u32 barriers, at = 0, lap = 0;

  // The whole block calls this, and then synchronises.
  DEV void init(u32 fillers, u32 drainers) const {
    if (threadIdx.x < 2 * STAGES) init_barrier(barriers + 8 * threadIdx.x, threadIdx.x % 2 ? drainers : fillers);
  }
  DEV u32 end() const { return barriers + 16 * STAGES; }
  DEV u32 full() const { return barriers + 16 * at; }
  DEV u32 empty() const { return barriers + 16 * at + 8; }
  DEV void await_full() const { await(full(), lap); }
  DEV void await_empty() const { await(empty(), lap ^ 1); }
  // For a warp that has finished with the stage.
  DEV void release() const {
    if (threadIdx.x % 32 == 0) arrive(empty());
  }
  DEV void advance(u32 stages = 1) {
    if ((at += stages) >= STAGES) at -= STAGES, lap ^= 1;
  }
};
