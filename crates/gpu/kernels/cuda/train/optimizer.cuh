// What the optimizer's two kernels share.
#pragma once
#include "common/common.cuh"

// As parameters.rs writes it.
struct Update {
  float targets;  // zero for a step that only adds to the gradients
  float rate, decay, epsilon, betas[2], corrections[2];
};

DEV float block_sum(float value) {
  float* warps = (float*)shared_memory;
  value = across_lanes<Add>(value);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes<Add>(threadIdx.x % 32 < THREADS / 32 ? warps[threadIdx.x % 32] : 0);
}
