// The gradient of attention's queries. It is flash attention over the keys once more, with the scores'
// gradients for weights, so the forward pass need not keep its totals.
//
// The grid is (KV heads x column blocks, tiles of queries).
#include "common/common.cuh"
#include "launch.h"
#include "train/attention_backward.cuh"

KERNEL(attention_backward_dq, 1) {
  launch_next();
  const QueryTile<OWN> tile(args, blockIdx.y);
  if (tile.exists || !blockIdx.y) pdl_wait(args.timestamp);
  if (!__shfl_sync(~0u, tile.exists, 0)) return;

  const int kv_head = blockIdx.x % KV_HEADS, first_column = blockIdx.x / KV_HEADS * COLUMNS, t = threadIdx.x % 4;
  const int last = __shfl_sync(~0u, tile.last_key(), 0), begin = __shfl_sync(~0u, tile.first_key(args) / STREAMED * STREAMED, 0);
  const u32 own = __shfl_sync(~0u, shared_address(shared_memory), 0);
  request<OWN>(own, [&](int within) {
    return RowPair{tile.query(args, kv_head, within), gradient_of(args, tile.row(within), tile.head(kv_head, within)), true};
  });
  request_entries<STREAMED>(args, own + STAGES_AT, tile.span, kv_head, begin, last);

  auto query = [](int r) { return threadIdx.x / 32 * 16 + 8 * r + threadIdx.x % 32 / 4; };
  float sums[COLUMNS / 2] = {}, tops[2] = {NO_SCORE, NO_SCORE}, totals[2] = {}, scales[2], drifts[2];
  int positions[2];
  UNROLL for (int r = 0; r < 2; r++) {
    const int row = tile.row(query(r));
    positions[r] = tile.position(query(r)), scales[r] = args.d_out.scales[row];
    drifts[r] = args.deltas.row(row)[tile.head(kv_head, query(r))] / scales[r];
  }

  ROLLED for (int start = begin, turn = 0; start <= last; start += STREAMED, turn ^= 1) {
    await_stage();
    if (start + STREAMED <= last) request_entries<STREAMED>(args, own + STAGES_AT + (turn ^ 1) * STAGE_BYTES, tile.span, kv_head, start + STREAMED, last);
    const u32 stage = own + STAGES_AT + turn * STAGE_BYTES;
    float scores[STREAMED / 2], d_weights[STREAMED / 2];
    both_dots(scores, d_weights, own, stage);
    UNROLL for (int r = 0; r < 2; r++) {
      auto index = [&](int i) { return i / 2 * 4 + 2 * r + i % 2; };
      float top = tops[r], total = 0;
      UNROLL for (int i = 0; i < STREAMED / 4; i++) {
        const float score = score_of(args, scores[index(i)]);
        d_weights[index(i)] = (d_weights[index(i)] - drifts[r]) * (cap_slope(args, score) * SHRINK);
        const int behind = positions[r] - start - 2 * t - (i / 2 * 8 + i % 2);
        top = fmaxf(top, scores[index(i)] = u32(behind) < u32(args.window) ? score : minus_infinity());
      }
      top = across_lanes<Max, 1, 4>(top);
      UNROLL for (int i = 0; i < STREAMED / 4; i++) {
        const float weight = fast_exp2(scores[index(i)] - top);
        total += weight, d_weights[index(i)] *= weight;
      }
      const float fade = fast_exp2(tops[r] - top);
      tops[r] = top, totals[r] = fmaf(totals[r], fade, total);
      UNROLL for (int i = 0; i < COLUMNS / 4; i++) sums[index(i)] *= fade;
    }
    const Weights d_scores(d_weights);
    pin_all(sums);
    begin_products();
    start_sums(sums, d_scores, stage, first_column / 64);
    finish_products();
    pin_all(sums);
  }

  UNROLL for (int r = 0; r < 2; r++) {
    const float total = across_lanes<Add, 1, 4>(totals[r]);
    const int row = tile.row(query(r)), head = tile.head(kv_head, query(r));
    if (!tile.has(query(r))) continue;
    store_sums<KEY_DIM>(args.gradients.row(row) + head * KEY_DIM, sums, r, first_column, args.scale * scales[r] / (SHRINK * total));
    if (!first_column && !t) *note_of(args, kv_head, row, head % GROUP) = {tops[r] + log2f(total) - exponent_of(scales[r]), drifts[r], positions[r] + 1};
  }
}
