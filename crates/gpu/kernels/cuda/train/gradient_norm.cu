// Partial sums of the squared norm of all gradients, one for each block. adamw.cu adds them up.
//
// Grid:  a grid-stride loop over all parameters.
// Constants: none.
#include "train/optimizer.cuh"
#include "launch.h"

KERNEL(gradient_norm, 1) {
  pdl_wait(args.timestamp);
  if (!args.update->targets) return;
  float total = 0;
  for (u64 i = blockIdx.x * THREADS + threadIdx.x; i < args.count; i += gridDim.x * THREADS)
    total = fmaf(args.gradients[i], args.gradients[i], total);
  total = block_sum(total);
  if (!threadIdx.x) args.partial_norms[blockIdx.x] = total;
}
