// The optimizer step: clips the mean gradient to a norm of one, applies AdamW, and zeroes the gradients.
//
// Grid:  a grid-stride loop over all parameters, with as many blocks as gradient_norm.cu.
// Constants: none.
#include "train/optimizer.cuh"
#include "launch.h"

KERNEL(adamw, 1) {
  pdl_wait(args.timestamp);
  const Update update = *args.update;
  if (!update.targets) return;
  float total = 0;
  for (int i = threadIdx.x; i < gridDim.x; i += THREADS) total += args.partial_norms[i];
  const float gradient_scale = 1 / fmaxf(sqrtf(block_sum(total)), update.targets);
  for (u64 i = blockIdx.x * THREADS + threadIdx.x; i < args.count; i += gridDim.x * THREADS) {
    const float gradient = args.gradients[i] * gradient_scale, value = args.values[i];
    const float mean = update.betas[0] * args.means[i] + (1 - update.betas[0]) * gradient;
    const float square = update.betas[1] * args.squares[i] + (1 - update.betas[1]) * gradient * gradient;
    const float direction =
        mean * update.corrections[0] / (sqrtf(square * update.corrections[1]) + update.epsilon);
    args.values[i] = value - update.rate * (direction + update.decay * value);
    args.gradients[i] = 0, args.means[i] = mean, args.squares[i] = square;
  }
}
