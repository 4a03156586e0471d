// Draws a token from each row of logits, as `Draw::choose` defines it.
//
// The grid is (SLICES, rows). Each block finds the best candidates of its slice, and the last one to
// finish finds the best of those and draws. A candidate is a key that sorts as it should: its logit's
// bits above its token's, all of which differ, or 0 for none.
#include "common/common.cuh"
#include "launch.h"

constexpr int EACH = ceil_div(VOCABULARY, SLICES * THREADS), MERGED_EACH = ceil_div(SLICES * MAX_CANDIDATES, THREADS);
constexpr u32 NOT_A_NUMBER = ~0u, NOTHING = ~1u;

// As draws.rs writes them.
struct Draw {
  int first_adjustment, adjustments, top_k;
  float top_p, min_p, sharpness, uniform;
};
struct Adjustment {
  u32 token;
  float bias, penalty, deduction;
};

struct Shared {
  u64 tops[THREADS], best[MAX_CANDIDATES], bar;
  union {
    float slice[EACH * THREADS];
    u64 pool[MAX_CANDIDATES * (EACH > MERGED_EACH ? EACH : MERGED_EACH)];
    float weights[2][MAX_CANDIDATES];
  };
  u32 pooled, finished, token;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && MAX_CANDIDATES <= THREADS);

// NaN becomes infinity, which then comes out on top.
DEV u64 candidate(float logit, u32 token) {
  const u32 bits = logit == logit ? __float_as_uint(logit) : 0x7f800000;
  return logit == minus_infinity() ? 0 : u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~token;
}
DEV float logit_of(u64 key) { return key ? __uint_as_float(key >> 63 ? key >> 32 & 0x7fffffff : ~key >> 32) : minus_infinity(); }

DEV int rank_among(const u64* keys, int count, u64 key) {
  int rank = 0;
  for (int i = 0; i < count; i++) rank += keys[i] > key;
  return rank;
}

// Leaves the `count` largest of the block's keys in `best`, in order. Only the threads with the
// `count` largest maxima can have any, and none is below the least of those maxima.
template <int N> DEV void keep_best(const u64 (&keys)[N], int count, Shared& shared) {
  u64 top = 0;
  UNROLL for (int i = 0; i < N; i++) top = keys[i] > top ? keys[i] : top;
  shared.tops[threadIdx.x] = top;
  if (threadIdx.x < MAX_CANDIDATES) shared.best[threadIdx.x] = 0;
  if (!threadIdx.x) shared.bar = 1, shared.pooled = 0;
  __syncthreads();
  if (top && rank_among(shared.tops, THREADS, top) == count - 1) shared.bar = top;
  __syncthreads();
  const u64 bar = shared.bar;
  UNROLL for (int i = 0; i < N; i++)
    if (keys[i] >= bar) shared.pool[atomicAdd(&shared.pooled, 1)] = keys[i];
  __syncthreads();
  for (int i = threadIdx.x; i < shared.pooled; i += THREADS) {
    const int rank = rank_among(shared.pool, shared.pooled, shared.pool[i]);
    if (rank < count) shared.best[rank] = shared.pool[i];
  }
  __syncthreads();
}

DEV void search_slice(const Args& args, const Draw& draw, Shared& shared) {
  const u32 first = blockIdx.x * EACH * THREADS;
  UNROLL for (int at = 0; at < EACH * THREADS; at += THREADS) {
    const u32 token = first + at + threadIdx.x;
    shared.slice[at + threadIdx.x] = token < VOCABULARY ? args.logits.row(blockIdx.y)[token] : minus_infinity();
  }
  __syncthreads();
  for (int i = threadIdx.x; i < draw.adjustments; i += THREADS) {
    const Adjustment change = ((const Adjustment*)((const Draw*)args.params + gridDim.y))[draw.first_adjustment + i];
    if (change.token - first >= EACH * THREADS || change.token >= VOCABULARY) continue;
    float& logit = shared.slice[change.token - first];
    const float biased = logit + change.bias;
    logit = (biased > 0 ? biased / change.penalty : __fmul_rn(biased, change.penalty)) - change.deduction;
  }
  __syncthreads();
  u64 keys[EACH];
  UNROLL for (int i = 0; i < EACH; i++) keys[i] = candidate(shared.slice[i * THREADS + threadIdx.x], first + i * THREADS + threadIdx.x);
  keep_best(keys, draw.top_k, shared);
}

// Thread i speaks for candidate i. All add in the same order, so their intervals leave no gap.
DEV u32 choose(const Draw& draw, Shared& shared) {
  const int own = threadIdx.x, count = draw.top_k;
  auto sums = [&](float* weights, float weight) {
    if (own < count) weights[own] = weight;
    __syncthreads();
    float2 before_and_all{};
    for (int i = 0; i < count; i++) before_and_all = {i == own ? before_and_all.y : before_and_all.x, before_and_all.y + weights[i]};
    return before_and_all;
  };
  const u64 key = own < count ? shared.best[own] : 0;
  const float peak = logit_of(shared.best[0]), below = logit_of(key) - peak;
  if (peak == minus_infinity()) return NOTHING;
  if (peak == -minus_infinity()) return NOT_A_NUMBER;
  if (!own) shared.token = ~u32(key);

  const float2 plain = sums(shared.weights[0], expf(below));
  const bool is_cut = own && ((draw.top_p < 1 && plain.x >= draw.top_p * plain.y) || expf(below) < draw.min_p);
  const float weight = key && !is_cut ? expf(below * draw.sharpness) : 0;
  const float2 tempered = sums(shared.weights[1], weight);
  const float target = __fmul_rn(draw.uniform, tempered.y);
  if (tempered.x <= target && target < tempered.x + weight) shared.token = ~u32(key);
  __syncthreads();
  return shared.token;
}

KERNEL(sample, 2) {
  Shared& shared = *(Shared*)shared_memory;
  const int row = blockIdx.y;
  const Draw draw = ((const Draw*)args.params)[row];
  search_slice(args, draw, shared);

  // [rank][slice], so that the threads' maxima are the slices' best.
  u64* candidates = args.candidates + row * SLICES * MAX_CANDIDATES;
  if (threadIdx.x < draw.top_k) candidates[threadIdx.x * SLICES + blockIdx.x] = shared.best[threadIdx.x];
  if (!is_last_to_finish(args.flags + row, SLICES, shared.finished)) return;
  u64 keys[MERGED_EACH];
  UNROLL for (int i = 0; i < MERGED_EACH; i++) keys[i] = i * THREADS + threadIdx.x < draw.top_k * SLICES ? __ldcg(candidates + i * THREADS + threadIdx.x) : 0;
  keep_best(keys, draw.top_k, shared);

  const u32 token = choose(draw, shared);
  if (threadIdx.x) return;
  args.tokens[row] = token;
  if (!row && token < VOCABULARY) args.next_tokens->token = args.next_outputs->token = token;
}
