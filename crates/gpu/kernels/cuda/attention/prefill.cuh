// What the attention kernels for spans share.
//
// A query is a (row, head of the group) pair, so that any group size fills the tiles. Tiles of keys start at
// multiples of their size, and one that a query cannot see leaves its sums as they are. So a query's result
// does not depend on how its sequence was cut into steps.
#pragma once
#include "attention/attention.cuh"
#include "common/accumulator.cuh"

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

// Of a warp's 16 queries, which are the rows of its scores and sums.
template <int KEYS, int COLUMNS> struct RunningSoftmax {
  static constexpr int ROWS = TileSums::ROWS;
  float sums[COLUMNS / 2] = {}, tops[2] = {NO_SCORE, NO_SCORE}, totals[ROWS] = {}, fades[ROWS];
  int positions[ROWS];
  int first_open, last_open;  // All 16 queries see the keys between these.

  template <class Tile> DEV RunningSoftmax(const Args& args, const Tile& tile, int first_query)
      : first_open(first_seen(args, tile.position(first_query + 15))), last_open(tile.position(first_query)) {
    UNROLL for (int r = 0; r < ROWS; r++) positions[r] = tile.position(first_query + TileSums::row(r));
  }

  // Turns the dot products with the keys from `start` on into weights. Before they are used, fade_sums must run.
  DEV void weigh(const Args& args, float* scores, int start) {
    // Without a cap the scale is a positive factor, which can wait until it costs nothing.
    const float factor = CAPPED ? 1 : score_of(args, 1);
    if (CAPPED) UNROLL for (int i = 0; i < KEYS / 2; i++) scores[i] = score_of(args, scores[i]);
    if (start < first_open || start + KEYS - 1 > last_open)
      UNROLL for (int i = 0; i < KEYS / 2; i++) {
        const int behind = positions[TileSums::r_of(i)] - start - TileSums::first_column() - TileSums::column(i);
        scores[i] = u32(behind) < u32(args.window) ? scores[i] : minus_infinity();
      }
    UNROLL for (int r = 0; r < ROWS; r++) {
      auto score = [&](int i) -> float& { return scores[TileSums::index(r, i)]; };
      float top = score(0), total = 0;
      UNROLL for (int i = 1; i < KEYS / 2 / ROWS; i++) top = fmaxf(top, score(i));
      top = fmaxf(tops[r], __fmul_rn(TileSums::across_row<Max>(top), factor));
      UNROLL for (int i = 0; i < KEYS / 2 / ROWS; i++) total += score(i) = fast_exp2(fmaf(score(i), factor, -top));
      fades[r] = fast_exp2(tops[r] - top);
      tops[r] = top, totals[r] = fmaf(totals[r], fades[r], total);
    }
  }

  DEV void fade_sums() {
    UNROLL for (int i = 0; i < COLUMNS / 2; i++) sums[i] *= fades[TileSums::r_of(i)];
  }

  template <class Tile, class Arguments> DEV void store(const Arguments& args, const Tile& tile, int kv_head, int first_query, int first_column) const {
    UNROLL for (int r = 0; r < ROWS; r++) {
      const float share = fast_reciprocal(TileSums::across_row<Add>(totals[r]));
      const int query = first_query + TileSums::row(r), row = tile.row(query), head_at = tile.head(kv_head, query) * VALUE_DIM;
      if (!tile.has(query)) continue;
      args.out.template store_row<OUT_WIDTH>(row, share, [&](auto store) {
        UNROLL for (int pair = 0; pair < COLUMNS / 4 / ROWS; pair++) {
          const int i = TileSums::index(r, 2 * pair);
          const u32 column = first_column + TileSums::column(i) + TileSums::first_column();
          if (VALUE_DIM % COLUMNS == 0 || column < VALUE_DIM) store(head_at + column, sums[i], sums[i + 1]);
        }
      });
    }
  }
};
