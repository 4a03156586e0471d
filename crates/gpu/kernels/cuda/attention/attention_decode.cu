// Attention for rows that share no keys, as in decoding, which is bound by the cache's bandwidth.
//
// The grid is (splits, KV heads x head blocks x column blocks, rows). Each warp takes whole pages straight
// into registers. Keys are the tensor cores' 16 rows and a group's heads their 8 columns. Only long contexts
// use more than one split; the last split to finish then merges them all, in a fixed order.
#include "common/pdl.cuh"
#include "launch.h"
#include "attention/attention.cuh"
#include "row_program.h"

constexpr int WARPS = THREADS / 32, HEAD_BLOCKS = ceil_div(GROUP, HEADS);

// Merging splits takes about as long as a warp needs for two pages.
constexpr int UNSPLIT_PAGES = 2 * WARPS, PAGES_AHEAD = 2;

// An unfinished softmax of HEADS queries: the largest score, and sums of weights and of weighted values.
struct alignas(16) Partial {
  float values[HEADS][COLUMNS + 4];  // The padding spreads the heads over the banks.
  DEV float& top(int head) { return values[head][COLUMNS]; }
  DEV float& total(int head) { return values[head][COLUMNS + 1]; }
};
static_assert(WARPS * sizeof(Partial) + 16 <= SHARED_BYTES && HEADS <= 8);

// Joins `count` partials and calls done(head, column, four weighted sums, top, total).
template <int MOST, class Read, class Done> DEV void merge(const Partial* partials, int count, Read read, Done done) {
  for (int item = threadIdx.x; item < HEADS * COLUMNS / 4; item += THREADS) {
    const int head = item / (COLUMNS / 4), column = item % (COLUMNS / 4) * 4;
    float top = NO_SCORE, total = 0;
    float4 sums{};
    // In batches, whose loads are all in flight together.
    for (int first = 0; first < count; first += MOST) {
      float4 values[MOST];
      float2 states[MOST];
      float new_top = top;
      UNROLL for (int i = 0; i < MOST; i++) {
        const float* row = partials[min(first + i, count - 1)].values[head];
        values[i] = read((const float4*)(row + column)), states[i] = read((const float2*)(row + COLUMNS));
        new_top = fmaxf(new_top, states[i].x);
      }
      const float fade = fast_exp2(top - new_top);
      top = new_top, total *= fade, sums = {sums.x * fade, sums.y * fade, sums.z * fade, sums.w * fade};
      UNROLL for (int i = 0; i < MOST; i++) {
        const float weight = first + i < count ? fast_exp2(states[i].x - top) : 0;
        total += weight * states[i].y;
        sums = {sums.x + weight * values[i].x, sums.y + weight * values[i].y, sums.z + weight * values[i].z, sums.w + weight * values[i].w};
      }
    }
    done(head, column, sums, top, total);
  }
}

// A warp's running softmax. Lane 4g + t has heads 2t and 2t + 1, and of each 64 columns 8g to 8g + 7.
struct Softmax {
  float tops[2] = {NO_SCORE, NO_SCORE}, totals[2] = {}, sums[COLUMNS / 16][4] = {};

  // Adds the keys of a page from `first` to `last`, counted from the page's start.
  DEV void add_page(const Args& args, const u16* page, int first, int last, const u16* queries, int first_column) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    auto seen = [&](int key) { return key >= first && key <= last; };
    // Entries out of sight may hold anything, so the nearest one in sight is read instead.
    auto nearest = [&](int key) { return min(max(key, first), last); };
    auto load = [&](int key, int column) { return __ldcg((const uint4*)(page + nearest(key) * ENTRY + column)); };
    auto load_key = [&](int key, int column) { return Q8_KEYS ? quants_of<false>(page, nearest(key), column).widened() : load(key, column); };

    // Quantized values are widened last, so that nothing waits for them before the keys are on their way.
    uint4 values[COLUMNS / 64][4];
    Quants quants[COLUMNS / 64][4];
    UNROLL for (int piece = 0; piece < COLUMNS / 64; piece++)
      UNROLL for (int i = 0; i < 4; i++) {
        const int key = 2 * t + i % 2 + i / 2 * 8, column = min(first_column + 64 * piece + 8 * g, VALUE_DIM - 8);
        if constexpr (Q8_VALUES) quants[piece][i] = quants_of<true>(page, nearest(key), column);
        else values[piece][i] = load(key, VALUE_AT + column);
      }

    // A dot product does not mind the order of its terms, so each lane takes 16 plain bytes of both sides.
    float dots[2][4] = {};
    UNROLL for (int column = 0; column < KEY_DIM; column += 32) {
      const uint4 upper = load_key(g, column + 8 * t), lower = load_key(g + 8, column + 8 * t), query = *(const uint4*)(queries + column + 8 * t);
      const u32 a[8] = {upper.x, lower.x, upper.y, lower.y, upper.z, lower.z, upper.w, lower.w};
      mma(dots[0], a, query.x, query.y);
      mma(dots[1], a + 4, query.z, query.w);
      if (column % 128 == 96) settle(dots[0], 8);
    }

    float weights[4];
    UNROLL for (int i = 0; i < 4; i++) weights[i] = seen(g + i / 2 * 8) ? score_of(args, dots[0][i] + dots[1][i]) : minus_infinity();
    UNROLL for (int head = 0; head < 2; head++) {
      const float top = fmaxf(tops[head], across_lanes<Max, 4>(fmaxf(weights[head], weights[head + 2])));
      const float fade = fast_exp2(tops[head] - top);
      weights[head] = fast_exp2(weights[head] - top), weights[head + 2] = fast_exp2(weights[head + 2] - top);
      tops[head] = top, totals[head] = totals[head] * fade + weights[head] + weights[head + 2];
      UNROLL for (int i = 0; i < COLUMNS / 16; i++) sums[i][head] *= fade, sums[i][head + 2] *= fade;
    }
    const u32 early = transposed(halves(weights[0], weights[1])), late = transposed(halves(weights[2], weights[3]));
    if constexpr (Q8_VALUES)
      UNROLL for (int i = 0; i < COLUMNS / 16; i++) values[i / 4][i % 4] = quants[i / 4][i % 4].widened();
    UNROLL for (int i = 0; i < COLUMNS / 16; i++) {
      auto word = [&](int key) {
        const uint4& four = values[i / 4][key];
        return i % 4 == 0 ? four.x : i % 4 == 1 ? four.y : i % 4 == 2 ? four.z : four.w;
      };
      const u32 a[4] = {__byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
                        __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)};
      mma(sums[i], a, early, late);
    }
  }

  DEV void write(Partial& to) const {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    UNROLL for (int h = 0; h < 2; h++) {
      const int head = 2 * t + h;
      const float total = across_lanes<Add, 4>(totals[h]);
      if (head >= HEADS) continue;
      if (!g) to.top(head) = tops[h], to.total(head) = total;
      UNROLL for (int i = 0; i < COLUMNS / 16; i += 2)
        *(float4*)&to.values[head][i / 4 * 64 + 8 * g + i % 4 * 2] = {sums[i][h], sums[i][h + 2], sums[i + 1][h], sums[i + 1][h + 2]};
    }
  }
};

KERNEL(attention_decode, 2) {
  launch_next();
  if (args.grid.is_padding()) return await_previous_grid();
  const int row = args.grid.block_z(), unit = args.grid.block_y(), split = args.grid.block_x(), warp = warp_index();
  const RowInfo info = args.rows[row];
  const int first = first_seen(args, info.position), first_page = first / PAGE_TOKENS, last_page = info.position / PAGE_TOKENS;
  const int pages = last_page - first_page + 1;
  const int splits = pages <= UNSPLIT_PAGES ? 1 : min(args.grid.x, ceil_div(pages, WARPS));
  if (info.position < 0 || split >= splits) return await_previous_grid();

  const int first_column = unit % COLUMN_BLOCKS * COLUMNS, first_head = unit / COLUMN_BLOCKS % HEAD_BLOCKS * HEADS;
  const int kv_head = unit / (COLUMN_BLOCKS * HEAD_BLOCKS);
  // The warp's next pages, which are on their way to L2, and one more whose number is.
  int page = first_page + split * WARPS + warp;
  const int stride = splits * WARPS;
  u32 ahead[PAGES_AHEAD + 1];
  auto look_up = [&](int i) { ahead[i] = args.pages.page(info.table, min(page + i * stride, last_page) * PAGE_TOKENS); };
  auto request = [&](int i) {
    if (page + i * stride <= last_page && !first_column && !first_head) prefetch_bulk(entries_of(args, ahead[i], kv_head), HEAD_PAGE * 2);
  };
  UNROLL for (int i = 0; i <= PAGES_AHEAD; i++) look_up(i);
  UNROLL for (int i = 0; i < PAGES_AHEAD; i++) request(i);

  if constexpr (HAS_PROLOGUE) {
    row_program(args, row, !split && !unit, (float*)shared_memory);
    __syncthreads();
  } else {
    pdl_wait(args.timestamp);
  }

  Softmax softmax;
  const u16* queries = query_of(args, row, kv_head * GROUP + min(first_head + threadIdx.x % 32 / 4, GROUP - 1));
  ROLLED while (page <= last_page) {
    const int start = page * PAGE_TOKENS;
    const u16* entries = entries_of(args, ahead[0], kv_head);
    request(PAGES_AHEAD);
    page += stride;
    UNROLL for (int i = 0; i < PAGES_AHEAD; i++) ahead[i] = ahead[i + 1];
    look_up(PAGES_AHEAD);
    softmax.add_page(args, entries, max(first - start, 0), min(info.position - start, PAGE_TOKENS - 1), queries, first_column);
  }
  Partial* of_warps = (Partial*)shared_memory;
  softmax.write(of_warps[warp]);
  __syncthreads();

  auto finish = [&](int head, int column, float4 sums, float, float total) {
    if (first_head + head >= GROUP || first_column + column >= VALUE_DIM) return;
    const int at = (kv_head * GROUP + first_head + head) * VALUE_DIM + first_column + column;
    args.out.store_row<OUT_WIDTH>(row, fast_reciprocal(total), [&](auto store) { store(at, sums.x, sums.y), store(at + 2, sums.z, sums.w); });
  };
  auto from_shared = [](auto* from) { return *from; };
  if (splits == 1) return merge<WARPS>(of_warps, WARPS, from_shared, finish);

  const int item = row * args.grid.y + unit;
  Partial* of_splits = (Partial*)args.partials + item * args.grid.x;
  merge<WARPS>(of_warps, WARPS, from_shared, [&](int head, int column, float4 sums, float top, float total) {
    *(float4*)&of_splits[split].values[head][column] = sums;
    if (!column) of_splits[split].top(head) = top, of_splits[split].total(head) = total;
  });
  if (!is_last_to_finish(args.flags + item, splits, *(u32*)(of_warps + WARPS))) return;
  merge<16>(of_splits, splits, [](auto* from) { return __ldcg(from); }, finish);
}
