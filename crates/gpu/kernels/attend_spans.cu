// Flash attention for the rows of a span, which share their keys.
//
// A query is a (row, head of the group) pair, so that any group size fills the tiles. The grid is
// (KV heads x column blocks, tiles of queries), and each block finds its own span. A warp has
// FRAGMENTS x 16 queries; keys and values pass through two stages of shared memory.
#include "common.cuh"
#include "launch.h"
#include "attention.cuh"

constexpr int WARP_QUERIES = 16 * FRAGMENTS, QUERIES = THREADS / 32 * WARP_QUERIES;
// In bytes. Sixteen more than needed put a matrix's rows into different banks.
constexpr int QUERY_PITCH = 2 * KEY_DIM + 16, ENTRY_PITCH = 2 * (KEY_DIM + COLUMNS) + 16, STAGE_BYTES = KEYS * ENTRY_PITCH;
static_assert(QUERIES * QUERY_PITCH + 2 * STAGE_BYTES <= SHARED_BYTES);

// Finds this block's span and first query. The longest tiles come first, so that none runs alone at the end.
DEV bool find_tile(const Args& args, SpanInfo& span, int& first_query) {
  for (int index = 0, tile = blockIdx.y; index < args.span_count; index++) {
    span = args.spans[index];
    const int tiles = ceil_div(span.rows * GROUP, QUERIES);
    first_query = (tiles - 1 - tile) * QUERIES;
    if (tile < tiles) return true;
    tile -= tiles;
  }
  return false;
}

// Starts to fetch the keys from `start` on. Those outside `first` to `last` become zeros.
DEV void request_keys(const Args& args, u32 stage, int table, int kv_head, int first_column, int start, int first, int last) {
  constexpr int KEY_THREADS = THREADS / PAGE_TOKENS;
  const int key = threadIdx.x / KEY_THREADS, column = threadIdx.x % KEY_THREADS * 8;
  UNROLL for (int page = 0; page < KEYS; page += PAGE_TOKENS) {
    const int position = start + page + key;
    const u16* entry = page_entries(args, table, min(start + page, last), kv_head) + key * ENTRY + column;
    const u32 to = stage + (page + key) * ENTRY_PITCH + 2 * column;
    const bool seen = position >= first && position <= last;
    UNROLL for (int at = 0; at < KEY_DIM; at += 8 * KEY_THREADS)
      if (at + 8 * KEY_THREADS <= KEY_DIM || at + column < KEY_DIM) copy16(to + 2 * at, entry + at, seen);
    UNROLL for (int at = 0; at < COLUMNS; at += 8 * KEY_THREADS) {
      const bool exists = VALUE_DIM % COLUMNS == 0 || first_column + at + column < VALUE_DIM;
      if (at + 8 * KEY_THREADS <= COLUMNS || at + column < COLUMNS)
        copy16(to + 2 * (KEY_DIM + at), entry + (exists ? VALUE_AT + first_column + at : 0), seen && exists);
    }
  }
}

KERNEL(attend_spans, 1) {
  launch_next();
  SpanInfo span;
  int first_query;
  const bool has_work = find_tile(args, span, first_query);
  if (has_work || !blockIdx.y) await_previous(args.stamp);
  if (!has_work) return;

  const int lane = threadIdx.x % 32, warp = warp_index(), g = lane / 4, t = lane % 4;
  const int kv_head = blockIdx.x / COLUMN_BLOCKS, first_column = blockIdx.x % COLUMN_BLOCKS * COLUMNS;
  const int last_query = span.rows * GROUP - 1, warp_query = first_query + warp * WARP_QUERIES;
  auto position_of = [&](int query) { return span.position + min(query, last_query) / GROUP; };
  const int first = first_seen(args, position_of(first_query)), last = position_of(first_query + QUERIES - 1);
  const int warp_first = position_of(warp_query), warp_last = position_of(warp_query + WARP_QUERIES - 1);

  const u32 queries = shared_address(shared_memory), stages = queries + QUERIES * QUERY_PITCH;
  for (int unit = threadIdx.x; unit < QUERIES * KEY_DIM / 8; unit += THREADS) {
    const int within = unit / (KEY_DIM / 8), column = unit % (KEY_DIM / 8) * 8, query = min(first_query + within, last_query);
    copy16(queries + within * QUERY_PITCH + 2 * column, query_of(args, span.first_row + query / GROUP, kv_head * GROUP + query % GROUP) + column);
  }
  const int begin = first / PAGE_TOKENS * PAGE_TOKENS;
  request_keys(args, stages, span.table, kv_head, first_column, begin, first, last);

  float sums[FRAGMENTS][COLUMNS / 8][4] = {}, totals[FRAGMENTS][2] = {}, tops[FRAGMENTS][2];
  UNROLL for (int f = 0; f < FRAGMENTS; f++) tops[f][0] = tops[f][1] = NO_SCORE;

  ROLLED for (int start = begin, turn = 0; start <= last; start += KEYS, turn ^= 1) {
    await_own_copies();
    __syncthreads();
    if (start + KEYS <= last) request_keys(args, stages + (turn ^ 1) * STAGE_BYTES, span.table, kv_head, first_column, start + KEYS, first, last);
    if (start > warp_last || warp_query > last_query) continue;
    const u32 stage = stages + turn * STAGE_BYTES;

    float scores[FRAGMENTS][KEYS / 8][4] = {};
    UNROLL for (int column = 0; column < KEY_DIM; column += 16) {
      u32 a[FRAGMENTS][4];
      UNROLL for (int f = 0; f < FRAGMENTS; f++)
        load_matrices(a[f], queries + (warp * WARP_QUERIES + 16 * f + lane % 16) * QUERY_PITCH + 2 * column + lane / 16 * 16);
      UNROLL for (int key = 0; key < KEYS; key += 16) {
        u32 b[4];
        load_matrices(b, stage + (key + lane / 16 * 8 + lane % 8) * ENTRY_PITCH + 2 * column + lane / 8 % 2 * 16);
        UNROLL for (int f = 0; f < FRAGMENTS; f++) {
          mma(scores[f][key / 8], a[f], b[0], b[1]);
          mma(scores[f][key / 8 + 1], a[f], b[2], b[3]);
        }
      }
    }

    const bool needs_mask = start + KEYS - 1 > warp_first || start < first_seen(args, warp_last);
    UNROLL for (int f = 0; f < FRAGMENTS; f++)
      UNROLL for (int r = 0; r < 2; r++) {
        auto each = [&](auto visit) {
          UNROLL for (int i = 0; i < KEYS / 4; i++) visit(scores[f][i / 2][2 * r + i % 2], i / 2 * 8 + i % 2);
        };
        each([&](float& score, int) { score = score_of(args, score); });
        if (needs_mask) {
          const int behind = position_of(warp_query + 16 * f + 8 * r + g) - start - 2 * t;
          each([&](float& score, int key) { score = u32(behind - key) < u32(args.window) ? score : minus_infinity(); });
        }
        float top = tops[f][r], total = 0;
        each([&](float& score, int) { top = fmaxf(top, score); });
        top = across_lanes<Max, 1, 4>(top);
        each([&](float& score, int) { total += score = fast_exp2(score - top); });
        const float fade = fast_exp2(tops[f][r] - top);
        tops[f][r] = top, totals[f][r] = totals[f][r] * fade + total;
        UNROLL for (int i = 0; i < COLUMNS / 8; i++) sums[f][i][2 * r] *= fade, sums[f][i][2 * r + 1] *= fade;
      }

    UNROLL for (int key = 0; key < KEYS; key += 16) {
      u32 a[FRAGMENTS][4];
      UNROLL for (int f = 0; f < FRAGMENTS; f++)
        UNROLL for (int i = 0; i < 4; i++) a[f][i] = halves(scores[f][key / 8 + i / 2][i % 2 * 2], scores[f][key / 8 + i / 2][i % 2 * 2 + 1]);
      UNROLL for (int column = 0; column < COLUMNS; column += 16) {
        u32 b[4];
        load_matrices_transposed(b, stage + (key + lane % 16) * ENTRY_PITCH + 2 * (KEY_DIM + column) + lane / 16 * 16);
        UNROLL for (int f = 0; f < FRAGMENTS; f++) {
          mma(sums[f][column / 8], a[f], b[0], b[1]);
          mma(sums[f][column / 8 + 1], a[f], b[2], b[3]);
        }
      }
    }
  }

  UNROLL for (int f = 0; f < FRAGMENTS; f++)
    UNROLL for (int r = 0; r < 2; r++) {
      const float share = __fdividef(1, across_lanes<Add, 1, 4>(totals[f][r]));
      const int query = warp_query + 16 * f + 8 * r + g, head_at = (kv_head * GROUP + query % GROUP) * VALUE_DIM;
      UNROLL for (int i = 0; i < COLUMNS / 8; i++) {
        const int column = first_column + 8 * i + 2 * t;
        if (query <= last_query && (VALUE_DIM % COLUMNS == 0 || column < VALUE_DIM))
          args.out.store<OUT_WIDTH>(span.first_row + query / GROUP, head_at + column, sums[f][i][2 * r] * share, sums[f][i][2 * r + 1] * share);
      }
    }
}
