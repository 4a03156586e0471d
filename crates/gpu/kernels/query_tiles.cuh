// What the two attention kernels for spans share.
//
// A query is a (row, head of the group) pair, so that any group size fills the tiles. Tiles of keys start at
// multiples of their size, and one that a query cannot see leaves its sums as they are. So a query's result
// does not depend on how its sequence was cut into steps.
#pragma once
#include "attention.cuh"

// Within a span the longest tiles come first, so that none runs alone at the end.
template <int QUERIES> struct QueryTile {
  SpanInfo span;
  int first_query;
  bool exists = false;

  DEV QueryTile(const Args& args, int tile) {
    for (int index = 0; index < args.span_count && !exists; index++) {
      span = args.spans[index];
      const int tiles = ceil_div(span.rows * GROUP, QUERIES);
      first_query = (tiles - 1 - tile) * QUERIES, exists = tile < tiles, tile -= tiles;
    }
  }
  DEV bool has(int within) const { return first_query + within < span.rows * GROUP; }
  // Queries past the span's end repeat its last one.
  DEV u32 index(int within) const { return min(first_query + within, span.rows * GROUP - 1); }
  DEV int row(int within) const { return span.first_row + index(within) / GROUP; }
  DEV int head(int kv_head, int within) const { return kv_head * GROUP + index(within) % GROUP; }
  DEV int position(int within) const { return span.position + index(within) / GROUP; }
  DEV const u16* query(const Args& args, int kv_head, int within) const { return query_of(args, row(within), head(kv_head, within)); }
  DEV int first_key(const Args& args) const { return first_seen(args, position(0)); }
  DEV int last_key() const { return position(QUERIES - 1); }
};

// Of a warp's 16 queries. Scores and sums lie as the tensor cores leave them: lane 4g + t has, of every
// eight columns, 2t and 2t + 1 of query g, then those of query g + 8.
template <int KEYS, int COLUMNS> struct RunningSoftmax {
  float sums[COLUMNS / 2] = {}, tops[2] = {NO_SCORE, NO_SCORE}, totals[2] = {}, fades[2];
  int positions[2];
  int first_open, last_open;  // All 16 queries see the keys between these.

  template <class Tile> DEV RunningSoftmax(const Args& args, const Tile& tile, int first_query)
      : first_open(first_seen(args, tile.position(first_query + 15))), last_open(tile.position(first_query)) {
    UNROLL for (int r = 0; r < 2; r++) positions[r] = tile.position(first_query + 8 * r + threadIdx.x % 32 / 4);
  }

  // Turns the dot products with the keys from `start` on into weights. Before they are used, fade_sums must run.
  DEV void weigh(const Args& args, float* scores, int start) {
    // Without a cap the scale is a positive factor, which can wait until it costs nothing.
    const float factor = CAPPED ? 1 : score_of(args, 1);
    if (CAPPED) UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] = score_of(args, scores[i]);
    if (start < first_open || start + KEYS - 1 > last_open)
      UNROLL for (int i = 0; i < KEYS / 2; i++) {
        const int behind = positions[i / 2 % 2] - start - 2 * (threadIdx.x % 4) - (i / 4 * 8 + i % 2);
        scores[i] = u32(behind) < u32(args.window) ? scores[i] : minus_infinity();
      }
    UNROLL for (int r = 0; r < 2; r++) {
      auto score = [&](int i) -> float& { return scores[i / 2 * 4 + 2 * r + i % 2]; };
      float top = score(0), total = 0;
      UNROLL for (int i = 1; i < KEYS / 4; i++) top = fmaxf(top, score(i));
      top = fmaxf(tops[r], __fmul_rn(across_lanes<Max, 1, 4>(top), factor));
      UNROLL for (int i = 0; i < KEYS / 4; i++) total += score(i) = fast_exp2(fmaf(score(i), factor, -top));
      fades[r] = fast_exp2(tops[r] - top);
      tops[r] = top, totals[r] = fmaf(totals[r], fades[r], total);
    }
  }

  DEV void fade_sums() {
    UNROLL for (int i = 0; i < COLUMNS / 2; i++) sums[i] *= fades[i / 2 % 2];
  }

  template <class Tile, class Arguments> DEV void store(const Arguments& args, const Tile& tile, int kv_head, int first_query, int first_column) const {
    UNROLL for (int r = 0; r < 2; r++) {
      const float share = fast_reciprocal(across_lanes<Add, 1, 4>(totals[r]));
      const int query = first_query + 8 * r + threadIdx.x % 32 / 4, row = tile.row(query), head_at = tile.head(kv_head, query) * VALUE_DIM;
      if (!tile.has(query)) continue;
      args.out.template store_row<OUT_WIDTH>(row, share, [&](auto store) {
        UNROLL for (int i = 0; i < COLUMNS / 8; i++) {
          const u32 column = first_column + 8 * i + 2 * (threadIdx.x % 4);
          if (VALUE_DIM % COLUMNS == 0 || column < VALUE_DIM) store(head_at + column, sums[4 * i + 2 * r], sums[4 * i + 2 * r + 1]);
        }
      });
    }
  }
};
