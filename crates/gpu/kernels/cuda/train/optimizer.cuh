// Shared by gradient_norm.cu and adamw.cu: the step's hyperparameters, and a block-wide sum.
#pragma once
#include "common/common.cuh"

// The host writes this for each step.
struct Update {
  float targets;  // the number of target tokens, or zero for a step that only accumulates gradients
  float rate, decay, epsilon, betas[2], corrections[2];
};

DEV float block_sum(float value) {
  float* warps = (float*)shared_memory;
  value = warp_reduce<Add>(value);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce<Add>(threadIdx.x % 32 < THREADS / 32 ? warps[threadIdx.x % 32] : 0);
}
