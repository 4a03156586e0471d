// The gradients of attention's keys and values, from the notes of attention_backward_dq.cu.
//
// The grid is (KV heads x column blocks, tiles of keys). The queries' rows differ in scale, so each weight
// is scaled down by its row's share of the largest.
#include "common/common.cuh"
#include "launch.h"
#include "train/attention_backward.cuh"

// The largest weight in f16.
constexpr float HEADROOM = 0x1p14f;

KERNEL(attention_backward_dkv, 1) {
  launch_next();
  SpanInfo span;
  int start = blockIdx.y * OWN, index = 0;
  for (; index < args.span_count && start >= (span = args.spans[index]).rows; index++) start -= ceil_div(span.rows, OWN) * OWN;
  const bool exists = __shfl_sync(~0u, index < args.span_count, 0);
  if (exists || !blockIdx.y) pdl_wait(args.timestamp);
  if (!exists) return;

  const int kv_head = blockIdx.x % KV_HEADS, first_column = blockIdx.x / KV_HEADS * COLUMNS, t = threadIdx.x % 4;
  const int end_row = min(span.rows, start + OWN + min(args.window, span.rows));
  const int begin = __shfl_sync(~0u, start * GROUP, 0), end = __shfl_sync(~0u, end_row * GROUP, 0);
  const u32 own = __shfl_sync(~0u, shared_address(shared_memory), 0);
  auto request_queries = [&](int turn, int first) {
    request<STREAMED>(own + STAGES_AT + turn * STAGE_BYTES, [&](int within) {
      const u32 query = min(first + within, end - 1), row = span.first_row + query / GROUP, head = kv_head * GROUP + query % GROUP;
      return RowPair{query_of(args, row, head), gradient_of(args, row, head), first + within < end};
    });
    for (int within = threadIdx.x; within < STREAMED; within += THREADS)
      copy16(own + NOTES_AT + 16 * (turn * STREAMED + within), note_of(args, kv_head, span.first_row, first + within), first + within < end);
  };
  request_entries<OWN>(args, own, span, kv_head, start, span.rows - 1);
  request_queries(0, begin);

  float largest = 0;
  for (int row = start + threadIdx.x % 32; row < end_row; row += 32) largest = fmaxf(largest, args.d_out.scales[span.first_row + row]);
  largest = across_lanes<Max>(largest);
  const float lift = exponent_of(HEADROOM) - exponent_of(largest);
  const int key = start + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;  // The lane's other one is eight further.
  // A block past the last column of the narrower of the two repeats the first, and stores none of it.
  const int key_panel = first_column < KEY_DIM ? first_column / 64 : 0, value_panel = first_column < VALUE_DIM ? first_column / 64 : 0;

  float d_keys[COLUMNS / 2] = {}, d_values[COLUMNS / 2] = {};
  ROLLED for (int first = begin, turn = 0; first < end; first += STREAMED, turn ^= 1) {
    await_stage();
    if (first + STREAMED < end) request_queries(turn ^ 1, first + STREAMED);
    const u32 stage = own + STAGES_AT + turn * STAGE_BYTES;
    float scores[STREAMED / 2], d_weights[STREAMED / 2];
    both_dots(scores, d_weights, own, stage);
    UNROLL for (int column = 0; column < STREAMED / 4; column++) {
      const Note note = ((const Note*)(shared_memory + NOTES_AT))[turn * STREAMED + column / 2 * 8 + 2 * t + column % 2];
      UNROLL for (int r = 0; r < 2; r++) {
        const int i = column / 2 * 4 + 2 * r + column % 2;
        const float score = score_of(args, scores[i]);
        scores[i] = u32(note.end - 1 - key - 8 * r) < u32(args.window) ? fast_exp2(score + (lift - note.log_total)) : 0;
        d_weights[i] = scores[i] * (d_weights[i] - note.drift) * (cap_slope(args, score) * (SHRINK / HEADROOM));
      }
    }
    const Weights weights(scores), d_scores(d_weights);
    pin_all(d_keys), pin_all(d_values);
    begin_products();
    start_sums(d_values, weights, stage, KEY_PANELS + value_panel);
    start_sums(d_keys, d_scores, stage, key_panel);
    finish_products();
    pin_all(d_keys), pin_all(d_values);
  }

  UNROLL for (int r = 0; r < 2; r++) {
    if (key + 8 * r >= span.rows) continue;
    float* row = args.gradients.row(span.first_row + key + 8 * r);
    store_sums<KEY_DIM>(row + KEYS_AT + kv_head * KEY_DIM, d_keys, r, first_column, largest * args.scale * (OPERAND_SCALE / SHRINK));
    store_sums<VALUE_DIM>(row + VALUES_AT + kv_head * VALUE_DIM, d_values, r, first_column, largest / HEADROOM);
  }
}
