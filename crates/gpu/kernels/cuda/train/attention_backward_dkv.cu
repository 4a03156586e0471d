// Attention's backward pass for the keys and values: dK = dS^T Q and dV = P^T dO. It recomputes P from the
// SoftmaxStats that attention_backward_dq.cu stored.
//
// Grid:  (2 x KV heads x column blocks, key tiles). Two blocks take turns with a tile's queries, as the first
//        keys of a long span would otherwise keep one busy long after the others. Each adds its sums to the
//        zeros that the other kernel has left.
// Warps: each computes 16 keys. All of them load the streamed queries.
// From AttentionConfig: those of attention.cuh, and STREAMED (queries per stage).
//
// Rows of dO have different scales, so each probability is multiplied by its row's scale divided by the
// largest.
#include "common/common.cuh"
#include "launch.h"
constexpr bool KEYS_RESIDENT = true;
#include "train/attention_backward.cuh"

// Probabilities are multiplied by this before they are rounded to f16.
constexpr float P_SCALE = 0x1p14f;

KERNEL(attention_backward_dkv, 1) {
  pdl_launch_dependents();

  // ---- Find the key tile, and load it and the first queries ----

  SpanInfo span;
  int start = blockIdx.y * RESIDENT, index = 0;
  for (; index < args.span_count && start >= (span = args.spans[index]).rows; index++)
    start -= ceil_div(span.rows, RESIDENT) * RESIDENT;
  const bool exists = __shfl_sync(~0u, index < args.span_count, 0);
  if (exists || !blockIdx.y) pdl_wait(args.timestamp);
  if (!exists) return;

  const int kv_head = blockIdx.x / 2 % KV_HEADS;
  const int first_column = blockIdx.x / 2 / KV_HEADS * COLUMNS;
  const int t = threadIdx.x % 4;
  const int end_row = min(span.rows, start + RESIDENT + min(args.window, span.rows));
  const int begin = __shfl_sync(~0u, start * GROUP + blockIdx.x % 2 * STREAMED, 0);
  const int end = __shfl_sync(~0u, end_row * GROUP, 0);
  if (begin >= end) return;
  const u32 resident = __shfl_sync(~0u, shared_address(shared_memory), 0);
  auto load_queries = [&](int buffer, int first) {
    load_tile<STREAMED, QUERY_PANELS>(resident + STAGES_OFFSET + buffer * STAGE_BYTES, [&](int within) {
      const u32 query = min(first + within, end - 1);
      const u32 row = span.first_row + query / GROUP;
      const u32 head = kv_head * GROUP + query % GROUP;
      return RowPair{query_of(args, row, head), d_out_of(args, row, head), first + within < end};
    });
    for (int within = threadIdx.x; within < STREAMED; within += THREADS)
      cp_async_16(resident + STATS_OFFSET + 16 * (buffer * STREAMED + within),
                  stats_of(args, kv_head, span.first_row, first + within), first + within < end);
  };
  load_kv_tile<RESIDENT>(args, resident, span, kv_head, start, span.rows - 1);
  load_queries(0, begin);

  float max_scale = 0;
  for (int row = start + threadIdx.x % 32; row < end_row; row += 32)
    max_scale = fmaxf(max_scale, args.d_out.scales[span.first_row + row]);
  max_scale = warp_reduce<Max>(max_scale);
  const float log_scale = exponent_of(P_SCALE) - exponent_of(max_scale);
  // The lane holds this key and key + 8.
  const int key = start + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  // If keys and values differ in width, a block past the end of the narrower one recomputes its first panel
  // and stores none of it.
  const int key_panel = first_column < KEY_DIM ? first_column / 64 : 0;
  const int value_panel = first_column < VALUE_DIM ? first_column / 64 : 0;

  // ---- Main loop, over the queries that can see these keys ----

  float d_keys[COLUMNS / 2] = {}, d_values[COLUMNS / 2] = {};
  NO_UNROLL
  for (int first = begin, buffer = 0; first < end; first += 2 * STREAMED, buffer ^= 1) {
    wait_stage();
    if (first + 2 * STREAMED < end) load_queries(buffer ^ 1, first + 2 * STREAMED);
    const u32 stage = resident + STAGES_OFFSET + buffer * STAGE_BYTES;
    float scores[STREAMED / 2], d_probs[STREAMED / 2];
    compute_s_and_dp(scores, d_probs, resident, stage);
    UNROLL
    for (int column = 0; column < STREAMED / 4; column++) {
      const int within = column / 2 * 8 + 2 * t + column % 2;
      const SoftmaxStats stats =
          ((const SoftmaxStats*)(shared_memory + STATS_OFFSET))[buffer * STREAMED + within];
      const int row = span.first_row + stats.end - 1, head = kv_head * GROUP + (first + within) % GROUP;
      UNROLL
      for (int r = 0; r < 2; r++) {
        const int i = column / 2 * 4 + 2 * r + column % 2, distance = stats.end - 1 - key - 8 * r;
        const float score = score_of(args, scores[i]);
        const bool is_seen = u32(distance) < u32(args.window) && is_listed(args, row, key + 8 * r);
        scores[i] =
            is_seen ? fast_exp2(biased(score, biases_of(args, row, head), distance) + (log_scale - stats.lse))
                    : 0;
        const float d_score = scores[i] * (d_probs[i] - stats.delta);
        d_probs[i] = d_score * (cap_derivative(args, score) * (DS_SCALE / P_SCALE));
        if (BIAS_EXTENT > 0 && is_seen && distance < BIAS_EXTENT && !first_column)
          args.gradients.row(row)[BIASES_OFFSET + head * BIAS_EXTENT + distance] =
              d_score * (max_scale / P_SCALE);
      }
    }
    const HalfFragments probs(scores), d_scores(d_probs);
    fence_registers(d_keys), fence_registers(d_values);
    begin_mma();
    issue_accumulate(d_values, probs, stage, KEY_PANELS + value_panel);
    issue_accumulate(d_keys, d_scores, stage, key_panel);
    finish_mma();
    fence_registers(d_keys), fence_registers(d_values);
  }

  // ---- Epilogue ----

  UNROLL
  for (int r = 0; r < 2; r++) {
    if (key + 8 * r >= span.rows) continue;
    float* row = args.gradients.row(span.first_row + key + 8 * r);
    store_gradient<KEY_DIM, true>(row + KEYS_OFFSET + kv_head * KEY_DIM, d_keys, r, first_column,
                                  max_scale * args.scale * (OPERAND_SCALE / DS_SCALE));
    store_gradient<VALUE_DIM, true>(row + VALUES_OFFSET + kv_head * VALUE_DIM, d_values, r, first_column,
                                    max_scale / P_SCALE);
  }
}
