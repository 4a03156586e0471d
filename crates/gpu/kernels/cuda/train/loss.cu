// The cross-entropy loss of each row of logits: log-sum-exp minus the target's logit, by an online softmax. A
// negative target gives a loss of 0.
//
// Grid:  one block for each row.
// From LossConfig: VOCABULARY, CAPPED (whether logits are soft-capped).
#include "common/common.cuh"
#include "launch.h"

KERNEL(loss, 1) {
  constexpr int BATCH = 8;
  pdl_launch_dependents();
  pdl_wait(args.timestamp);
  if (int(blockIdx.x) >= *args.live_rows) return;
  const float* logits = args.logits.row(blockIdx.x);
  const int target = args.targets[blockIdx.x];
  auto logit = [&](int token) { return CAPPED ? capped(logits[token], args.cap) : logits[token]; };

  float row_max = -1e30f, row_sum = 0;
  for (int first = threadIdx.x; first < VOCABULARY && target >= 0; first += BATCH * THREADS) {
    float batch[BATCH], old_max = row_max;
    UNROLL
    for (int i = 0; i < BATCH; i++)
      row_max = fmaxf(row_max, batch[i] = first + i * THREADS < VOCABULARY ? logit(first + i * THREADS)
                                                                           : minus_infinity());
    row_sum *= __expf(old_max - row_max);
    UNROLL
    for (int i = 0; i < BATCH; i++) row_sum += __expf(batch[i] - row_max);
  }
  auto reduce_warp = [&] {
    const float warp_max = warp_reduce<Max>(row_max);
    row_sum = warp_reduce<Add>(row_sum * __expf(row_max - warp_max)), row_max = warp_max;
  };
  reduce_warp();
  float2* warps = (float2*)shared_memory;
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = {row_max, row_sum};
  __syncthreads();
  if (threadIdx.x >= 32) return;
  row_max = warps[threadIdx.x % (THREADS / 32)].x;
  row_sum = threadIdx.x < THREADS / 32 ? warps[threadIdx.x].y : 0;
  reduce_warp();
  if (!threadIdx.x) args.losses[blockIdx.x] = target < 0 ? 0 : row_max - logit(target) + logf(row_sum);
}
