// Samples one token from each row of logits, as the host's sampler defines it: logit biases and penalties,
// top-k, top-p, min-p and temperature.
//
// Grid:  (SLICES, rows). Each block finds the top k of its slice of the vocabulary. The last block of a row
//        to finish merges those and samples.
// Constants: VOCABULARY, SLICES, MAX_CANDIDATES (the largest k).
//
// A candidate is a 64-bit sort key, with the logit in its high half and the inverted token id in its low
// half. Keys are therefore distinct, and ties go to the lower id. The key 0 means no candidate.
#include "common/common.cuh"
#include "launch.h"

constexpr int PER_THREAD = ceil_div(VOCABULARY, (SLICES * THREADS));
constexpr int MERGED_PER_THREAD = ceil_div(SLICES * MAX_CANDIDATES, THREADS);
// Results that are not tokens: a logit was NaN or +infinity, or all of them were -infinity.
constexpr u32 NOT_A_NUMBER = ~0u, NOTHING = ~1u;

// The host writes one SampleParams for each row, followed by the Adjustments of all rows.
struct SampleParams {
  int first_adjustment, adjustments, top_k;
  float top_p, min_p, inverse_temperature, uniform;
};
struct Adjustment {
  u32 token;
  float bias, penalty, deduction;
};

struct Shared {
  u64 thread_maxes[THREADS], best[MAX_CANDIDATES], threshold;
  union {
    float slice[PER_THREAD * THREADS];
    u64 pool[MAX_CANDIDATES * (PER_THREAD > MERGED_PER_THREAD ? PER_THREAD : MERGED_PER_THREAD)];
    float weights[2][MAX_CANDIDATES];
  };
  u32 pooled, finished, token;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && MAX_CANDIDATES <= THREADS);

// NaN is mapped to infinity, so that it sorts first and gets reported.
DEV u64 candidate(float logit, u32 token) {
  const u32 bits = logit == logit ? __float_as_uint(logit) : 0x7f800000;
  return logit == minus_infinity() ? 0 : u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~token;
}
DEV float logit_of(u64 key) {
  return key ? __uint_as_float(key >> 63 ? key >> 32 & 0x7fffffff : ~key >> 32) : minus_infinity();
}

DEV int rank_among(const u64* keys, int count, u64 key) {
  int rank = 0;
  for (int i = 0; i < count; i++) rank += keys[i] > key;
  return rank;
}

// Leaves the block's `count` largest keys in `best`, in descending order. None of them is below the count-th
// largest of the threads' maxima, so only keys that reach this threshold are ranked.
template <int N> DEV void block_top_k(const u64 (&keys)[N], int count, Shared& shared) {
  u64 thread_max = 0;
  UNROLL
  for (int i = 0; i < N; i++) thread_max = keys[i] > thread_max ? keys[i] : thread_max;
  shared.thread_maxes[threadIdx.x] = thread_max;
  if (threadIdx.x < MAX_CANDIDATES) shared.best[threadIdx.x] = 0;
  if (!threadIdx.x) shared.threshold = 1, shared.pooled = 0;
  __syncthreads();
  if (thread_max && rank_among(shared.thread_maxes, THREADS, thread_max) == count - 1)
    shared.threshold = thread_max;
  __syncthreads();
  const u64 threshold = shared.threshold;
  UNROLL
  for (int i = 0; i < N; i++)
    if (keys[i] >= threshold) shared.pool[atomicAdd(&shared.pooled, 1)] = keys[i];
  __syncthreads();
  for (int i = threadIdx.x; i < shared.pooled; i += THREADS) {
    const int rank = rank_among(shared.pool, shared.pooled, shared.pool[i]);
    if (rank < count) shared.best[rank] = shared.pool[i];
  }
  __syncthreads();
}

// Applies the adjustments to this block's slice of the logits, and finds its top k.
DEV void slice_top_k(const Args& args, const SampleParams& params, Shared& shared) {
  const u32 first = blockIdx.x * PER_THREAD * THREADS;
  UNROLL
  for (int offset = 0; offset < PER_THREAD * THREADS; offset += THREADS) {
    const u32 token = first + offset + threadIdx.x;
    shared.slice[offset + threadIdx.x] =
        token < VOCABULARY ? args.logits.row(blockIdx.y)[token] : minus_infinity();
  }
  __syncthreads();
  for (int i = threadIdx.x; i < params.adjustments; i += THREADS) {
    const Adjustment adjustment =
        ((const Adjustment*)((const SampleParams*)args.params + gridDim.y))[params.first_adjustment + i];
    if (adjustment.token - first >= PER_THREAD * THREADS || adjustment.token >= VOCABULARY) continue;
    float& logit = shared.slice[adjustment.token - first];
    const float biased = logit + adjustment.bias;
    logit = (biased > 0 ? biased / adjustment.penalty : __fmul_rn(biased, adjustment.penalty)) -
            adjustment.deduction;
  }
  __syncthreads();
  u64 keys[PER_THREAD];
  UNROLL
  for (int i = 0; i < PER_THREAD; i++)
    keys[i] = candidate(shared.slice[i * THREADS + threadIdx.x], first + i * THREADS + threadIdx.x);
  block_top_k(keys, params.top_k, shared);
}

// Thread i handles candidate i. All threads add the weights in the same order, so that their intervals of the
// cumulative distribution leave no gaps.
DEV u32 sample_token(const SampleParams& params, Shared& shared) {
  const int rank = threadIdx.x, count = params.top_k;
  auto prefix_sum = [&](float* weights, float weight) {
    if (rank < count) weights[rank] = weight;
    __syncthreads();
    float2 prefix_and_total{};
    for (int i = 0; i < count; i++)
      prefix_and_total = {i == rank ? prefix_and_total.y : prefix_and_total.x,
                          prefix_and_total.y + weights[i]};
    return prefix_and_total;
  };
  const u64 key = rank < count ? shared.best[rank] : 0;
  const float max_logit = logit_of(shared.best[0]), shifted = logit_of(key) - max_logit;
  if (max_logit == minus_infinity()) return NOTHING;
  if (max_logit == -minus_infinity()) return NOT_A_NUMBER;
  if (!rank) shared.token = ~u32(key);

  const float2 untempered = prefix_sum(shared.weights[0], expf(shifted));
  const bool is_filtered = rank && ((params.top_p < 1 && untempered.x >= params.top_p * untempered.y) ||
                                    expf(shifted) < params.min_p);
  const float weight = key && !is_filtered ? expf(shifted * params.inverse_temperature) : 0;
  const float2 tempered = prefix_sum(shared.weights[1], weight);
  const float target = __fmul_rn(params.uniform, tempered.y);
  if (tempered.x <= target && target < tempered.x + weight) shared.token = ~u32(key);
  __syncthreads();
  return shared.token;
}

KERNEL(sample, 2) {
  Shared& shared = *(Shared*)shared_memory;
  const int row = blockIdx.y;
  const SampleParams params = ((const SampleParams*)args.params)[row];
  slice_top_k(args, params, shared);

  // Candidates are stored as [rank][slice], so that in the merge the threads' maxima are the slices' best
  // keys.
  u64* candidates = args.candidates + row * SLICES * MAX_CANDIDATES;
  if (threadIdx.x < params.top_k) candidates[threadIdx.x * SLICES + blockIdx.x] = shared.best[threadIdx.x];
  if (!is_last_block(args.flags + row, SLICES, shared.finished)) return;
  u64 keys[MERGED_PER_THREAD];
  UNROLL
  for (int i = 0; i < MERGED_PER_THREAD; i++)
    keys[i] = i * THREADS + threadIdx.x < params.top_k * SLICES
                  ? __ldcg(candidates + i * THREADS + threadIdx.x)
                  : 0;
  block_top_k(keys, params.top_k, shared);

  const u32 token = sample_token(params, shared);
  if (threadIdx.x) return;
  args.tokens[row] = token;
  // The first row's token also becomes the next step's input, which can then start without the host.
  if (!row && token < VOCABULARY) args.next_tokens->token = args.next_outputs->token = token;
}
