// Shared by the two kernels of FlashAttention's backward pass. With P = softmax(S), dO the output's gradient,
// delta = rowsum(O o dO) and o the elementwise product:
//   dP = dO V^T    dS = P o (dP - delta)    dQ = dS K    dK = dS^T Q    dV = P^T dO
// A block keeps RESIDENT rows of one side (queries or keys) in shared memory, 16 for each warp, and streams
// the other side through two stages of STREAMED rows. No sum has more than two atomic adds,
// so results are deterministic.
//
// A row is a key with its value, or a query with its dO. A tile of rows is stored in swizzled panels of 64
// columns, with the panels of the keys or queries first. A latent is stored once, as both key and value.
//
// The kernel defines KEYS_RESIDENT.
#pragma once
#include "attention/prefill.cuh"

constexpr int RESIDENT = THREADS / 2;
constexpr int KEY_PANELS = ceil_div(KEY_DIM, 64);
constexpr int VALUE_PANELS = ceil_div(VALUE_DIM, 64);
constexpr int FIRST_VALUE_PANEL = LATENT ? 0 : KEY_PANELS;
constexpr int QUERY_PANELS = KEY_PANELS + VALUE_PANELS, KV_PANELS = LATENT ? KEY_PANELS : QUERY_PANELS;
constexpr int PANEL_BYTES = 128 * STREAMED;
constexpr int STAGES_OFFSET = 128 * RESIDENT * (KEYS_RESIDENT ? KV_PANELS : QUERY_PANELS);
constexpr int STAGE_BYTES = PANEL_BYTES * (KEYS_RESIDENT ? QUERY_PANELS : KV_PANELS);
constexpr int STATS_OFFSET = STAGES_OFFSET + 2 * STAGE_BYTES;
// A row of the result holds dQ, dK and dV, and then the gradients of any sinks and biases.
constexpr int KEYS_OFFSET = KV_HEADS * GROUP * KEY_DIM, VALUES_OFFSET = KEYS_OFFSET + KV_HEADS * KEY_DIM;
constexpr int SINKS_OFFSET = VALUES_OFFSET + KV_HEADS * VALUE_DIM;
constexpr int BIASES_OFFSET = SINKS_OFFSET + (SINKS ? KV_HEADS * GROUP : 0);
static_assert(STATS_OFFSET + 2 * 16 * STREAMED <= SHARED_BYTES);
// Each row of dO is scaled so that its largest magnitude is about 2^10. dS is multiplied by this factor,
// which keeps those rows' dot products with V within f16's range.
constexpr float DS_SCALE = 0x1p-6f;

// What the dQ kernel stores about each query for the dK and dV kernel.
struct alignas(16) SoftmaxStats {
  float lse;    // the base-2 log-sum-exp of its scores, minus log2 of its dO's scale
  float delta;  // dot(O, dO), with dO in its scaled form
  int end;      // its position plus one, so that zero-filled stats mask every key
};

DEV SoftmaxStats* stats_of(const Args& args, int kv_head, int row, int group_head) {
  return (SoftmaxStats*)args.softmax_stats + (u64(kv_head) * args.capacity + row) * GROUP + group_head;
}
DEV const u16* d_out_of(const Args& args, int row, int head) {
  return args.d_out.values + u64(row) * (ceil_div(OUT_WIDTH, 64) * 64) + head * VALUE_DIM;
}
// log2 of a power of two.
DEV float exponent_of(float scale) { return int(__float_as_uint(scale) >> 23) - 127; }
// The derivative of the soft cap, given the capped score.
DEV float cap_derivative(const Args& args, float score) {
  const float ratio = score * fast_reciprocal(args.cap * LOG2_E);
  return CAPPED ? 1 - ratio * ratio : 1;
}

// Whether sparse attention lets a row see a key that the causal mask leaves it.
template <class Arguments> DEV bool is_listed(const Arguments& args, int row, int key) {
  if constexpr (SPARSE_WIDTH > 0) {
    const float* list = args.positions.row(row);
    // Until a row has more positions than its list, that has them all.
    if (key < SPARSE_WIDTH && list[key] == key) return true;
    int low = 0;
    NO_UNROLL
    for (int high = SPARSE_WIDTH - 1; low < high;) {
      const int middle = (low + high) / 2;
      if (list[middle] >= 0 && list[middle] < key) low = middle + 1;
      else high = middle;
    }
    return list[low] == key;
  }
  return true;
}

// A row's two parts: a key and its value, or a query and its dO.
struct RowPair {
  const u16 *first, *second;
  bool exists;
};

// Starts to load a tile, given each row's RowPair. Rows that do not exist become zeros.
template <int ROWS, int PANELS, class Pair> DEV void load_tile(u32 tile, Pair pair_of) {
  const int column = threadIdx.x % 8 * 8;
  UNROLL
  for (int first = 0; first < ROWS; first += THREADS / 8) {
    const int row = first + threadIdx.x / 8;
    const RowPair pair = pair_of(row);
    UNROLL
    for (int panel = 0; panel < PANELS; panel++) {
      const bool is_first = panel < KEY_PANELS;
      const int offset = 64 * (is_first ? panel : panel - KEY_PANELS) + column;
      const bool valid = pair.exists && offset < (is_first ? KEY_DIM : VALUE_DIM);
      cp_async_16(tile + 128 * (panel * ROWS + row) + (2 * column ^ row % 8 * 16),
                  (is_first ? pair.first : pair.second) + offset, valid);
    }
  }
}

// Starts to load the keys and values from position `start` on. Those after `last` become zeros.
template <int ROWS>
DEV void load_kv_tile(const Args& args, u32 tile, const SpanInfo& span, int kv_head, int start, int last) {
  load_tile<ROWS, KV_PANELS>(tile, [&](int row) {
    const int position = min(start + row, last);
    const u16* entry =
        kv_page(args, args.pages.page(span.table, position), kv_head) + position % PAGE_TOKENS * ENTRY;
    return RowPair{entry, entry + VALUE_OFFSET, start + row <= last};
  });
}

// Waits until the last requested stage has arrived, and the whole block has finished with the other one.
DEV void wait_stage() {
  cp_async_wait_all();
  fence_proxy_async();
  __syncthreads();
}

template <int N, class T> DEV void fence_registers(T (&values)[N]) {
  UNROLL
  for (int i = 0; i < N; i++) fence_register(values[i]);
}
DEV void begin_mma() {
#if HAS_WGMMA
  wgmma_fence();
#endif
}
DEV void finish_mma() {
#if HAS_WGMMA
  wgmma_commit();
  wgmma_wait<0>();
#endif
}

// Issues the dot products of the warp's resident rows with the streamed rows, over DIM columns.
template <int DIM> DEV void issue_dots(float (&dots)[STREAMED / 2], u32 resident, u32 stage) {
#if HAS_WGMMA
  UNROLL
  for (int k = 0; k < DIM / 16; k++)
    wgmma_ss(dots, (resident & 0x3ffff) / 16 + k / 4 * 8 * RESIDENT + k % 4 * 2,
             (stage & 0x3ffff) / 16 + k / 4 * 8 * STREAMED + k % 4 * 2, k > 0);
#else
  const int lane = threadIdx.x % 32;
  UNROLL
  for (int i = 0; i < STREAMED / 2; i++) dots[i] = 0;
  UNROLL
  for (int k = 0; k < DIM / 16; k++) {
    u32 a[4], b[4];
    ldmatrix(a, resident + 128 * (k / 4 * RESIDENT + threadIdx.x / 32 * 16 + lane % 16) +
                    16 * ((k % 4 * 2 + lane / 16) ^ lane % 8));
    UNROLL
    for (int row = 0; row < STREAMED; row += 16) {
      ldmatrix(b, stage + 128 * (k / 4 * STREAMED + row + lane / 16 * 8 + lane % 8) +
                      16 * ((k % 4 * 2 + lane / 8 % 2) ^ lane % 8));
      mma_16x16(dots + row / 2, a, b[0], b[1], b[2], b[3]);
    }
  }
#endif
}

// Computes the unscaled scores S and dP.
DEV void compute_s_and_dp(float (&scores)[STREAMED / 2], float (&d_probs)[STREAMED / 2], u32 resident,
                          u32 stage) {
  begin_mma();
  issue_dots<KEY_DIM>(scores, resident, stage);
  issue_dots<VALUE_DIM>(d_probs, resident + 128 * RESIDENT * (KEYS_RESIDENT ? FIRST_VALUE_PANEL : KEY_PANELS),
                        stage + PANEL_BYTES * (KEYS_RESIDENT ? KEY_PANELS : FIRST_VALUE_PANEL));
  finish_mma();
  fence_registers(scores), fence_registers(d_probs);
}

// Accumulators, rounded to f16 as the A fragments of the next product.
struct HalfFragments {
  u32 pairs[STREAMED / 4];
  DEV explicit HalfFragments(const float (&weights)[STREAMED / 2]) {
    UNROLL
    for (int i = 0; i < STREAMED / 4; i++) pairs[i] = pack_half2(weights[2 * i], weights[2 * i + 1]);
    fence_registers(pairs);
  }
};

// Issues acc += weights * the streamed rows, for the COLUMNS columns from `panel` on.
DEV void issue_accumulate(float (&acc)[COLUMNS / 2], const HalfFragments& weights, u32 stage, int panel) {
  stage += PANEL_BYTES * panel;
  UNROLL
  for (int k = 0; k < STREAMED / 16; k++) {
#if HAS_WGMMA
    wgmma_rs<PANEL_BYTES>(acc, weights.pairs + 4 * k, (stage & 0x3ffff) / 16 + 128 * k);
#else
    const int lane = threadIdx.x % 32;
    UNROLL
    for (int column = 0; column < COLUMNS; column += 16) {
      u32 b[4];
      ldmatrix_trans(b, stage + 128 * (column / 64 * STREAMED + 16 * k + lane % 16) +
                            16 * ((column % 64 / 8 + lane / 16) ^ lane % 8));
      mma_16x16(acc + column / 2, weights.pairs + 4 * k, b[0], b[1], b[2], b[3]);
    }
#endif
  }
}

// Stores row r of the lane's two rows. `head` points to the start of that row's DIM gradients.
template <int DIM, bool ADDS = false>
DEV void store_gradient(float* head, const float* acc, int r, int first_column, float factor) {
  UNROLL
  for (int i = 0; i < COLUMNS / 8; i++) {
    const int column = first_column + 8 * i + 2 * (threadIdx.x % 4);
    const float2 pair = {acc[4 * i + 2 * r] * factor, acc[4 * i + 2 * r + 1] * factor};
    if (column >= DIM) continue;
    if (ADDS) atomicAdd(head + column, pair.x), atomicAdd(head + column + 1, pair.y);
    else *(float2*)(head + column) = pair;
  }
}
