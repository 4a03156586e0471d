// What the two kernels of attention's backward pass share. Each has OWN rows of one side, 16 to a warp, and
// streams the other side past them, STREAMED rows at a time. Nothing is added atomically, so results repeat.
//
// A row is a key and its value, or a query and its result's gradient. A tile of rows lies in swizzled
// panels of 64 columns, the keys' or queries' first.
#pragma once
#include "attention/prefill.cuh"

constexpr int OWN = THREADS / 2, KEY_PANELS = ceil_div(KEY_DIM, 64), VALUE_PANELS = ceil_div(VALUE_DIM, 64);
constexpr int ROW_BYTES = 128 * (KEY_PANELS + VALUE_PANELS), PANEL_BYTES = 128 * STREAMED;
constexpr int STAGES_AT = OWN * ROW_BYTES, STAGE_BYTES = STREAMED * ROW_BYTES, NOTES_AT = STAGES_AT + 2 * STAGE_BYTES;
constexpr int KEYS_AT = KV_HEADS * GROUP * KEY_DIM, VALUES_AT = KEYS_AT + KV_HEADS * KEY_DIM;  // in a row of the result
static_assert(NOTES_AT + 2 * 16 * STREAMED <= SHARED_BYTES);
// A row of gradients is scaled to reach 2^10. This keeps its dot products with values within f16.
constexpr float SHRINK = 0x1p-6f;

// What the queries' kernel leaves of each query for the keys' kernel.
struct alignas(16) Note {
  float log_total;  // of the weights before they are normalised, less the log of the gradient's scale
  float drift;      // the dot product of the result and its scaled gradient
  int end;          // one past its position, so that a note of zeros sees nothing
};

DEV Note* note_of(const Args& args, int kv_head, int row, int member) { return (Note*)args.softmax_stats + (u64(kv_head) * args.capacity + row) * GROUP + member; }
DEV const u16* gradient_of(const Args& args, int row, int head) {
  return args.d_out.values + u64(row) * (ceil_div(OUT_WIDTH, 64) * 64) + head * VALUE_DIM;
}
// Of a power of two.
DEV float exponent_of(float scale) { return int(__float_as_uint(scale) >> 23) - 127; }
// Of a score with respect to what it was before the cap.
DEV float cap_slope(const Args& args, float score) {
  const float share = score * fast_reciprocal(args.cap * LOG2_E);
  return CAPPED ? 1 - share * share : 1;
}

struct RowPair {
  const u16 *first, *second;
  bool exists;
};

// Starts to fetch a tile, given each row's pair.
template <int ROWS, class Pair> DEV void request(u32 tile, Pair pair_of) {
  const int column = threadIdx.x % 8 * 8;
  UNROLL for (int first = 0; first < ROWS; first += THREADS / 8) {
    const int row = first + threadIdx.x / 8;
    const RowPair pair = pair_of(row);
    UNROLL for (int panel = 0; panel < KEY_PANELS + VALUE_PANELS; panel++) {
      const bool is_first = panel < KEY_PANELS;
      const int at = 64 * (is_first ? panel : panel - KEY_PANELS) + column;
      const bool wanted = pair.exists && at < (is_first ? KEY_DIM : VALUE_DIM);
      copy16(tile + 128 * (panel * ROWS + row) + (2 * column ^ row % 8 * 16), (is_first ? pair.first : pair.second) + at, wanted);
    }
  }
}

// Those from `start` on, up to position `last`.
template <int ROWS> DEV void request_entries(const Args& args, u32 tile, const SpanInfo& span, int kv_head, int start, int last) {
  request<ROWS>(tile, [&](int row) {
    const int position = min(start + row, last);
    const u16* entry = entries_of(args, args.pages.page(span.table, position), kv_head) + position % PAGE_TOKENS * ENTRY;
    return RowPair{entry, entry + VALUE_AT, start + row <= last};
  });
}

// Waits for the stage that was requested last, and until the block is done with the other one.
DEV void await_stage() {
  await_own_copies();
  publish_shared();
  __syncthreads();
}

template <int N, class T> DEV void pin_all(T (&values)[N]) {
  UNROLL for (int i = 0; i < N; i++) pin(values[i]);
}
DEV void begin_products() {
#if HAS_WGMMA
  wgmma_begin();
#endif
}
DEV void finish_products() {
#if HAS_WGMMA
  wgmma_commit();
  wgmma_await<0>();
#endif
}

// The dot products of the warp's rows with the streamed ones, over DIM columns from `panel` on.
template <int DIM> DEV void start_dots(float (&dots)[STREAMED / 2], u32 own, u32 stage, int panel) {
  own += 128 * OWN * panel, stage += PANEL_BYTES * panel;
#if HAS_WGMMA
  UNROLL for (int k = 0; k < DIM / 16; k++)
    wgmma_shared(dots, (own & 0x3ffff) / 16 + k / 4 * 8 * OWN + k % 4 * 2, (stage & 0x3ffff) / 16 + k / 4 * 8 * STREAMED + k % 4 * 2, k > 0);
#else
  const int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < STREAMED / 2; i++) dots[i] = 0;
  UNROLL for (int k = 0; k < DIM / 16; k++) {
    u32 a[4], b[4];
    load_matrices(a, own + 128 * (k / 4 * OWN + threadIdx.x / 32 * 16 + lane % 16) + 16 * ((k % 4 * 2 + lane / 16) ^ lane % 8));
    UNROLL for (int row = 0; row < STREAMED; row += 16) {
      load_matrices(b, stage + 128 * (k / 4 * STREAMED + row + lane / 16 * 8 + lane % 8) + 16 * ((k % 4 * 2 + lane / 8 % 2) ^ lane % 8));
      mma16(dots + row / 2, a, b[0], b[1], b[2], b[3]);
    }
  }
#endif
}

// Scores before any scale, and the gradient of each weight.
DEV void both_dots(float (&scores)[STREAMED / 2], float (&d_weights)[STREAMED / 2], u32 own, u32 stage) {
  begin_products();
  start_dots<KEY_DIM>(scores, own, stage, 0);
  start_dots<VALUE_DIM>(d_weights, own, stage, KEY_PANELS);
  finish_products();
  pin_all(scores), pin_all(d_weights);
}

struct Weights {
  u32 pairs[STREAMED / 4];
  DEV explicit Weights(const float (&weights)[STREAMED / 2]) {
    UNROLL for (int i = 0; i < STREAMED / 4; i++) pairs[i] = halves(weights[2 * i], weights[2 * i + 1]);
    pin_all(pairs);
  }
};

// Adds the weighted streamed rows' COLUMNS columns from `panel` on.
DEV void start_sums(float (&sums)[COLUMNS / 2], const Weights& weights, u32 stage, int panel) {
  stage += PANEL_BYTES * panel;
  UNROLL for (int k = 0; k < STREAMED / 16; k++) {
#if HAS_WGMMA
    wgmma<PANEL_BYTES>(sums, weights.pairs + 4 * k, (stage & 0x3ffff) / 16 + 128 * k);
#else
    const int lane = threadIdx.x % 32;
    UNROLL for (int column = 0; column < COLUMNS; column += 16) {
      u32 b[4];
      load_matrices_transposed(b, stage + 128 * (column / 64 * STREAMED + 16 * k + lane % 16) + 16 * ((column % 64 / 8 + lane / 16) ^ lane % 8));
      mma16(sums + column / 2, weights.pairs + 4 * k, b[0], b[1], b[2], b[3]);
    }
#endif
  }
}

// Of the lane's two rows, which is r. `head` is where the row's DIM results start.
template <int DIM> DEV void store_sums(float* head, const float* sums, int r, int first_column, float factor) {
  UNROLL for (int i = 0; i < COLUMNS / 8; i++) {
    const int column = first_column + 8 * i + 2 * (threadIdx.x % 4);
    if (column < DIM) *(float2*)(head + column) = {sums[4 * i + 2 * r] * factor, sums[4 * i + 2 * r + 1] * factor};
  }
}
