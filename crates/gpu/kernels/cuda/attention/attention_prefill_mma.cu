// Flash attention for the rows of a span, which share their keys.
//
// The grid is (KV heads x column blocks, tiles of queries). A warp has 16 queries, and keys and values
// pass through two stages of shared memory.
#include "common/common.cuh"
#include "launch.h"
#include "attention/prefill.cuh"

constexpr int QUERIES = THREADS / 2;
// In bytes. Sixteen more than needed put a matrix's rows into different banks.
constexpr int QUERY_PITCH = 2 * KEY_DIM + 16, ENTRY_PITCH = 2 * (KEY_DIM + COLUMNS) + 16, STAGE_BYTES = KEYS * ENTRY_PITCH;
static_assert(QUERIES * QUERY_PITCH + 2 * STAGE_BYTES <= SHARED_BYTES);

constexpr int KEY_THREADS = THREADS / PAGE_TOKENS;

// The part of request_keys for Q8_0 keys or values, which pass through registers.
template <bool VALUES> DEV void widen_part(const Args& args, u32 stage, int table, int kv_head, int first_column, int start, int first, int last) {
  constexpr int PAGES = KEYS / PAGE_TOKENS, DIM = VALUES ? VALUE_DIM : KEY_DIM, WIDTH = VALUES ? COLUMNS : KEY_DIM;
  const int key = threadIdx.x / KEY_THREADS;
  const u16* pages[PAGES];
  UNROLL for (int i = 0; i < PAGES; i++) pages[i] = entries_of(args, args.pages.page(table, min(max(start + PAGE_TOKENS * i, first), last)), kv_head);
  auto row = [&](int i) { return i % PAGES * PAGE_TOKENS + key; };
  auto column = [&](int i) { return int(i / PAGES * KEY_THREADS + threadIdx.x % KEY_THREADS) * 8; };
  widen_each<PAGES * ceil_div(WIDTH, 8 * KEY_THREADS), 8>(
      [&](int i) {
        const int position = start + row(i), from = first_column + column(i);
        return quants_of<VALUES>(pages[i % PAGES], key, min(from, DIM - 8), position >= first && position <= last && from < DIM);
      },
      [&](int i, uint4 eight) {
        if (column(i) < WIDTH) *(uint4*)shared_pointer(stage + row(i) * ENTRY_PITCH + 2 * ((VALUES ? KEY_DIM : 0) + column(i))) = eight;
      });
}

// Starts to fetch the keys from `start` on. Those outside `first` to `last` become zeros.
DEV void request_keys(const Args& args, u32 stage, int table, int kv_head, int first_column, int start, int first, int last) {
  const int key = threadIdx.x / KEY_THREADS, column = threadIdx.x % KEY_THREADS * 8;
  UNROLL for (int page = 0; page < KEYS; page += PAGE_TOKENS) {
    const int position = start + page + key;
    const u16* entry = entries_of(args, args.pages.page(table, min(max(start + page, first), last)), kv_head) + key * ENTRY + column;
    const u32 to = stage + (page + key) * ENTRY_PITCH + 2 * column;
    const bool seen = position >= first && position <= last;
    UNROLL for (int at = 0; at < (Q8_KEYS ? 0 : KEY_DIM); at += 8 * KEY_THREADS)
      if (at + 8 * KEY_THREADS <= KEY_DIM || at + column < KEY_DIM) copy16(to + 2 * at, entry + at, seen);
    UNROLL for (int at = 0; at < (Q8_VALUES ? 0 : COLUMNS); at += 8 * KEY_THREADS) {
      const bool exists = VALUE_DIM % COLUMNS == 0 || first_column + at + column < VALUE_DIM;
      if (at + 8 * KEY_THREADS <= COLUMNS || at + column < COLUMNS)
        copy16(to + 2 * (KEY_DIM + at), entry + (exists ? VALUE_AT + first_column + at : 0), seen && exists);
    }
  }
  if constexpr (Q8_KEYS) widen_part<false>(args, stage, table, kv_head, 0, start, first, last);
  if constexpr (Q8_VALUES) widen_part<true>(args, stage, table, kv_head, first_column, start, first, last);
}

KERNEL(attention_prefill_mma, 1) {
  launch_next();
  const QueryTile<QUERIES> tile(args, blockIdx.y);
  if (tile.exists || !blockIdx.y) pdl_wait(args.timestamp);
  if (!tile.exists) return;

  const int lane = threadIdx.x % 32, warp_query = 16 * warp_index();
  const int kv_head = blockIdx.x / COLUMN_BLOCKS, first_column = blockIdx.x % COLUMN_BLOCKS * COLUMNS;
  const int first = tile.first_key(args), last = tile.last_key(), begin = first / KEYS * KEYS;
  const u32 queries = shared_address(shared_memory), stages = queries + QUERIES * QUERY_PITCH;
  for (int unit = threadIdx.x; unit < QUERIES * KEY_DIM / 8; unit += THREADS) {
    const int within = unit / (KEY_DIM / 8), column = unit % (KEY_DIM / 8) * 8;
    copy16(queries + within * QUERY_PITCH + 2 * column, tile.query(args, kv_head, within) + column);
  }
  request_keys(args, stages, tile.span.table, kv_head, first_column, begin, first, last);

  RunningSoftmax<KEYS, COLUMNS> softmax(args, tile, warp_query);
  ROLLED for (int start = begin, turn = 0; start <= last; start += KEYS, turn ^= 1) {
    await_own_copies();
    __syncthreads();
    if (start + KEYS <= last) request_keys(args, stages + (turn ^ 1) * STAGE_BYTES, tile.span.table, kv_head, first_column, start + KEYS, first, last);
    if (start > tile.position(warp_query + 15) || !tile.has(warp_query)) continue;
    const u32 stage = stages + turn * STAGE_BYTES;

    float scores[KEYS / 2] = {};
    u32 a[4], b[4];
    UNROLL for (int column = 0; column < KEY_DIM; column += 16) {
      load_matrices(a, queries + (warp_query + lane % 16) * QUERY_PITCH + 2 * column + lane / 16 * 16);
      UNROLL for (int key = 0; key < KEYS; key += 16) {
        load_matrices(b, stage + (key + lane / 16 * 8 + lane % 8) * ENTRY_PITCH + 2 * column + lane / 8 % 2 * 16);
        mma(scores + key / 2, a, b[0], b[1]);
        mma(scores + key / 2 + 4, a, b[2], b[3]);
      }
    }
    softmax.weigh(args, scores, start);
    softmax.fade_sums();
    UNROLL for (int key = 0; key < KEYS; key += 16) {
      UNROLL for (int i = 0; i < 4; i++) a[i] = halves(scores[key / 2 + 2 * i], scores[key / 2 + 2 * i + 1]);
      UNROLL for (int column = 0; column < COLUMNS; column += 16) {
        load_matrices_transposed(b, stage + (key + lane % 16) * ENTRY_PITCH + 2 * (KEY_DIM + column) + lane / 16 * 16);
        mma(softmax.sums + column / 2, a, b[0], b[1]);
        mma(softmax.sums + column / 2 + 4, a, b[2], b[3]);
      }
    }
  }
  softmax.store(args, tile, kv_head, warp_query, first_column);
}
