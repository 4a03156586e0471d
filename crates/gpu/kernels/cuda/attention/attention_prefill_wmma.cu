// Flash attention for the rows of a span, on RDNA.
//
// The grid is that of attention_prefill_mma.cu. Queries stay out of the little shared memory that there is. Values are
// transposed on their way into it, as no load can do so. Other blocks compute while one fills its only stage.
#include "common/common.cuh"
#include "launch.h"
#include "attention/prefill.cuh"

constexpr int QUERIES = THREADS / 2, KEY_THREADS = THREADS / PAGE_TOKENS;
// A query's first steps of 16 stay in the registers that the sums leave. The others come through the caches again.
constexpr int STEPS = KEY_DIM / 16, HELD_STEPS = least(STEPS, (160 - COLUMNS / 2 - KEYS / 2) * 4 / int(sizeof(Factor)) / 2 * 2);

// The padding puts neighbouring rows into different banks.
struct alignas(16) Shared {
  u16 keys[KEYS][KEY_DIM + 8];
  u16 values[COLUMNS][KEYS + 8];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// The twin of Quants for an f16 cache.
struct Halves {
  uint4 bits;
  u32 mask;
  DEV uint4 widened() const { return {bits.x & mask, bits.y & mask, bits.z & mask, bits.w & mask}; }
};

// Fetches the keys or the values from `start` on. Those outside `first` to `last` become zeros.
template <bool VALUES> DEV void stage(const Args& args, Shared& shared, int table, int kv_head, int first_column, int start, int first, int last) {
  constexpr int PAGES = KEYS / PAGE_TOKENS, DIM = VALUES ? VALUE_DIM : KEY_DIM, WIDTH = VALUES ? COLUMNS : KEY_DIM;
  // Neighbouring lanes store neighbouring values.
  const int key = VALUES ? threadIdx.x % PAGE_TOKENS : threadIdx.x / KEY_THREADS, unit = VALUES ? threadIdx.x / PAGE_TOKENS : threadIdx.x % KEY_THREADS;
  const u16* pages[PAGES];
  UNROLL for (int i = 0; i < PAGES; i++) pages[i] = entries_of(args, args.pages.page(table, min(max(start + PAGE_TOKENS * i, first), last)), kv_head);
  auto row = [&](int i) { return i % PAGES * PAGE_TOKENS + key; };
  auto column = [&](int i) { return (i / PAGES * KEY_THREADS + unit) * 8; };
  widen_each<PAGES * ceil_div(WIDTH, 8 * KEY_THREADS), 4>(
      [&](int i) {
        const int position = start + row(i), from = min(first_column + column(i), DIM - 8);
        const bool seen = position >= first && position <= last;
        if constexpr (VALUES ? Q8_VALUES : Q8_KEYS) return quants_of<VALUES>(pages[i % PAGES], key, from, seen);
        else return Halves{*(const uint4*)(pages[i % PAGES] + u32(key * ENTRY + (VALUES ? VALUE_AT : 0) + from)), seen ? ~0u : 0};
      },
      [&](int i, uint4 eight) {
        if (column(i) >= WIDTH) return;
        const u32 words[4] = {eight.x, eight.y, eight.z, eight.w};
        if constexpr (VALUES) UNROLL for (int j = 0; j < 8; j++) shared.values[column(i) + j][row(i)] = words[j / 2] >> j % 2 * 16;
        else *(uint4*)&shared.keys[row(i)][column(i)] = eight;
      });
}

DEV Factor factor_at(const u16* terms) {
  return factor_from([&](int eight) { return ((const uint4*)terms)[eight]; });
}

KERNEL(attention_prefill_wmma, 1) {
  const QueryTile<QUERIES> tile(args, blockIdx.y);
  if (tile.exists || !blockIdx.y) pdl_wait(args.timestamp);
  if (!tile.exists) return;

  Shared& shared = *(Shared*)shared_memory;
  const int warp_query = 16 * warp_index(), kv_head = blockIdx.x / COLUMN_BLOCKS, first_column = blockIdx.x % COLUMN_BLOCKS * COLUMNS;
  const int first = tile.first_key(args), last = tile.last_key();
  const u16* query = tile.query(args, kv_head, warp_query + own_row());
  Factor held[HELD_STEPS];
  UNROLL for (int step = 0; step < HELD_STEPS; step++) held[step] = factor_at(query + 16 * step);

  RunningSoftmax<KEYS, COLUMNS> softmax(args, tile, warp_query);
  ROLLED for (int start = first / KEYS * KEYS; start <= last; start += KEYS) {
    __syncthreads();
    stage<false>(args, shared, tile.span.table, kv_head, 0, start, first, last);
    stage<true>(args, shared, tile.span.table, kv_head, first_column, start, first, last);
    __syncthreads();
    if (start > tile.position(warp_query + 15) || !tile.has(warp_query)) continue;

    float scores[KEYS / 2] = {};
    auto add_step = [&](const Factor& queries, int step) {
      UNROLL for (int key = 0; key < KEYS; key += 16) multiply_tile(scores + key / 2, queries, factor_at(&shared.keys[key + given_column()][16 * step]));
    };
    UNROLL for (int step = 0; step < HELD_STEPS; step++) add_step(held[step], step);
    ROLLED for (int step = HELD_STEPS; step < STEPS; step += 2)
      UNROLL for (int i = step; i < step + 2; i++) add_step(factor_at(query + 16 * i), i);
    softmax.weigh(args, scores, start);
    softmax.fade_sums();
    UNROLL for (int key = 0; key < KEYS; key += 16) {
      const Factor weights = factor_of_sums(scores + key / 2);
      UNROLL for (int column = 0; column < COLUMNS; column += 16)
        multiply_tile(softmax.sums + column / 2, weights, factor_at(&shared.values[column + given_column()][key]));
    }
  }
  softmax.store(args, tile, kv_head, warp_query, first_column);
}
