// Cross-entropy, one block for each row of logits.
#include "common/common.cuh"
#include "launch.h"

KERNEL(loss, 1) {
  constexpr int BATCH = 8;
  launch_next();
  pdl_wait(args.timestamp);
  if (int(blockIdx.x) >= *args.live_rows) return;
  const float* logits = args.logits.row(blockIdx.x);
  const int target = args.targets[blockIdx.x];
  auto logit = [&](int token) { return CAPPED ? capped(logits[token], args.cap) : logits[token]; };

  float top = -1e30f, total = 0;
  for (int first = threadIdx.x; first < VOCABULARY && target >= 0; first += BATCH * THREADS) {
    float batch[BATCH], old_top = top;
    UNROLL for (int i = 0; i < BATCH; i++) top = fmaxf(top, batch[i] = first + i * THREADS < VOCABULARY ? logit(first + i * THREADS) : minus_infinity());
    total *= __expf(old_top - top);
    UNROLL for (int i = 0; i < BATCH; i++) total += __expf(batch[i] - top);
  }
  auto join = [&] {
    const float shared_top = across_lanes<Max>(top);
    total = across_lanes<Add>(total * __expf(top - shared_top)), top = shared_top;
  };
  join();
  float2* warps = (float2*)shared_memory;
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = {top, total};
  __syncthreads();
  if (threadIdx.x >= 32) return;
  top = warps[threadIdx.x % (THREADS / 32)].x, total = threadIdx.x < THREADS / 32 ? warps[threadIdx.x].y : 0;
  join();
  if (!threadIdx.x) args.losses[blockIdx.x] = target < 0 ? 0 : top - logit(target) + logf(total);
}
