// Attention's backward pass for the queries: dQ = dS K. It runs the online softmax over the keys again, so
// the forward pass need not save its log-sum-exp, and stores each query's SoftmaxStats for
// attention_backward_dkv.cu.
//
// Grid:  (KV heads x column blocks, query tiles).
// Warps: each computes 16 queries. All of them load the streamed keys and values.
// From AttentionConfig: those of attention.cuh, and STREAMED (keys per stage).
#include "common/common.cuh"
#include "launch.h"
constexpr bool KEYS_RESIDENT = false;
#include "train/attention_backward.cuh"

// A query's sink as a base-2 score, if it has one.
template <class Arguments> DEV float sink_of(const Arguments& args, int row, int head) {
  if constexpr (SINKS) return args.sinks.row(row)[head] * LOG2_E;
  return INITIAL_MAX;
}

KERNEL(attention_backward_dq, 1) {
  pdl_launch_dependents();
  const QueryTile<RESIDENT> tile(args, blockIdx.y);
  if (tile.exists || !blockIdx.y) pdl_wait(args.timestamp);
  if (!__shfl_sync(~0u, tile.exists, 0)) return;

  // ---- Load Q, dO and the first KV tile ----

  const int kv_head = blockIdx.x % KV_HEADS;
  const int first_column = blockIdx.x / KV_HEADS * COLUMNS;
  const int t = threadIdx.x % 4;
  const int last = __shfl_sync(~0u, tile.last_key(), 0);
  const int begin = __shfl_sync(~0u, tile.first_key(args) / STREAMED * STREAMED, 0);
  const u32 resident = __shfl_sync(~0u, shared_address(shared_memory), 0);
  load_tile<RESIDENT, QUERY_PANELS>(resident, [&](int within) {
    return RowPair{tile.query(args, kv_head, within),
                   d_out_of(args, tile.row(within), tile.head(kv_head, within)), true};
  });
  load_kv_tile<STREAMED>(args, resident + STAGES_OFFSET, tile.span, kv_head, begin, last);

  auto query = [](int r) { return threadIdx.x / 32 * 16 + 8 * r + threadIdx.x % 32 / 4; };
  float acc[COLUMNS / 2] = {};
  float row_maxes[2] = {INITIAL_MAX, INITIAL_MAX};
  float row_sums[2] = {}, scales[2], deltas[2];
  int positions[2];
  UNROLL
  for (int r = 0; r < 2; r++) {
    const int row = tile.row(query(r));
    positions[r] = tile.position(query(r)), scales[r] = args.d_out.scales[row];
    deltas[r] = args.deltas.row(row)[tile.head(kv_head, query(r))] / scales[r];
  }

  // ---- Main loop, over KV tiles ----

  NO_UNROLL
  for (int start = begin, buffer = 0; start <= last; start += STREAMED, buffer ^= 1) {
    wait_stage();
    if (start + STREAMED <= last)
      load_kv_tile<STREAMED>(args, resident + STAGES_OFFSET + (buffer ^ 1) * STAGE_BYTES, tile.span, kv_head,
                             start + STREAMED, last);
    const u32 stage = resident + STAGES_OFFSET + buffer * STAGE_BYTES;
    float scores[STREAMED / 2], d_probs[STREAMED / 2];
    compute_s_and_dp(scores, d_probs, resident, stage);
    UNROLL
    for (int r = 0; r < 2; r++) {
      auto index = [&](int i) { return i / 2 * 4 + 2 * r + i % 2; };
      float row_max = row_maxes[r], row_sum = 0;
      UNROLL
      for (int i = 0; i < STREAMED / 4; i++) {
        const float score = score_of(args, scores[index(i)]);
        d_probs[index(i)] = (d_probs[index(i)] - deltas[r]) * (cap_derivative(args, score) * DS_SCALE);
        const int distance = positions[r] - start - 2 * t - (i / 2 * 8 + i % 2);
        const int row = tile.row(query(r));
        const bool is_seen =
            u32(distance) < u32(args.window) && is_listed(args, row, positions[r] - distance);
        const float* biases = biases_of(args, row, tile.head(kv_head, query(r)));
        row_max =
            fmaxf(row_max, scores[index(i)] = is_seen ? biased(score, biases, distance) : minus_infinity());
      }
      row_max = warp_reduce<Max, 1, 4>(row_max);
      UNROLL
      for (int i = 0; i < STREAMED / 4; i++) {
        const float prob = fast_exp2(scores[index(i)] - row_max);
        row_sum += prob, d_probs[index(i)] *= prob;
      }
      const float rescale = fast_exp2(row_maxes[r] - row_max);
      row_maxes[r] = row_max, row_sums[r] = fmaf(row_sums[r], rescale, row_sum);
      UNROLL
      for (int i = 0; i < COLUMNS / 4; i++) acc[index(i)] *= rescale;
    }
    const HalfFragments d_scores(d_probs);
    fence_registers(acc);
    begin_mma();
    issue_accumulate(acc, d_scores, stage, first_column / 64);
    finish_mma();
    fence_registers(acc);
  }

  // ---- Epilogue ----

  UNROLL
  for (int r = 0; r < 2; r++) {
    const int row = tile.row(query(r)), head = tile.head(kv_head, query(r));
    // The limit keeps the sum finite for a sink far above all scores.
    const float sink = SINKS ? fast_exp2(-fmaxf(row_maxes[r] - sink_of(args, row, head), -100)) : 0;
    const float row_sum = warp_reduce<Add, 1, 4>(row_sums[r]) + sink;
    if (!tile.has(query(r))) continue;
    if (SINKS && !first_column && !t)
      args.gradients.row(row)[SINKS_OFFSET + head] = -sink / row_sum * deltas[r] * scales[r];
    // The other kernel writes the gradients of the biases that meet a key.
    for (int distance = t; distance < BIAS_EXTENT && !first_column; distance += 4)
      args.gradients.row(row)[BIASES_OFFSET + head * BIAS_EXTENT + distance] = 0;
    store_gradient<KEY_DIM>(args.gradients.row(row) + head * KEY_DIM, acc, r, first_column,
                            args.scale * scales[r] / (DS_SCALE * row_sum));
    // A row's heads take turns to clear what the other kernel adds to.
    for (int i = head % GROUP * 4 + t; i < (KEY_DIM + VALUE_DIM) / 4 && !first_column; i += 4 * GROUP) {
      const int offset =
          4 * i < KEY_DIM ? KEYS_OFFSET + kv_head * KEY_DIM : VALUES_OFFSET + kv_head * VALUE_DIM - KEY_DIM;
      *(float4*)(args.gradients.row(row) + offset + 4 * i) = {};
    }
    if (!first_column && !t)
      *stats_of(args, kv_head, row, head % GROUP) = {row_maxes[r] + log2f(row_sum) - exponent_of(scales[r]),
                                                     deltas[r], positions[r] + 1};
  }
}
