// A multi-stage producer-consumer pipeline in shared memory. Each stage has a "full" and an "empty" mbarrier.
// Every producer and consumer has its own Pipeline value, which tracks its current stage and phase.
#pragma once
#include "common/common.cuh"

template <int STAGES> struct Pipeline {
  u32 barriers, stage = 0, phase = 0;

  // Takes the arrivals that fill a stage and that free it. The whole block calls this, and then synchronizes.
  DEV void init(u32 producers, u32 consumers) const {
    if (threadIdx.x < 2 * STAGES)
      mbarrier_init(barriers + 8 * threadIdx.x, threadIdx.x % 2 ? consumers : producers);
  }
  // The address after the pipeline's last mbarrier.
  DEV u32 end() const { return barriers + 16 * STAGES; }
  DEV u32 full() const { return barriers + 16 * stage; }
  DEV u32 empty() const { return barriers + 16 * stage + 8; }
  DEV void wait_full() const { mbarrier_wait(full(), phase); }
  DEV void wait_empty() const { mbarrier_wait(empty(), phase ^ 1); }
  // A consumer warp calls this when it has finished with the stage.
  DEV void release() const {
    if (threadIdx.x % 32 == 0) mbarrier_arrive(empty());
  }
  DEV void advance(u32 stages = 1) {
    if ((stage += stages) >= STAGES) stage -= STAGES, phase ^= 1;
  }
};
