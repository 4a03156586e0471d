// The operations that stay within one row. A block works on a row, and a row program is a
// straight line of calls to these.
//
// A Row is spread over the block's registers, in quads of neighbouring values. A view is anything
// that can give any value by index: at(i), and quad(i) for multiples of four.
#pragma once
#include "common/common.cuh"

template <int WIDTH> struct Row {
  static constexpr int QUADS = ceil_div(WIDTH, 4 * THREADS);
  float values[QUADS][4];

  DEV static int index(int quad, int i = 0) { return 4 * (threadIdx.x + quad * THREADS) + i; }
  DEV static bool holds(int quad, int i = 0) { return 4 * (quad + 1) * THREADS <= WIDTH || index(quad, WIDTH % 4 ? i : 0) < WIDTH; }
  DEV float4 quad(int at) const { return {values[at][0], values[at][1], values[at][2], values[at][3]}; }
};

// The row of value(quad, i).
template <int WIDTH, class Value> DEV Row<WIDTH> tabulate(Value value) {
  Row<WIDTH> row;
  UNROLL for (int quad = 0; quad < row.QUADS; quad++)
    UNROLL for (int i = 0; i < 4; i++) row.values[quad][i] = value(quad, i);
  return row;
}
template <int WIDTH, class Function> DEV Row<WIDTH> map(const Row<WIDTH>& x, Function function) {
  return tabulate<WIDTH>([&](int quad, int i) { return function(x.values[quad][i]); });
}
template <int WIDTH, class Function> DEV Row<WIDTH> zip(const Row<WIDTH>& a, const Row<WIDTH>& b, Function function) {
  return tabulate<WIDTH>([&](int quad, int i) { return function(a.values[quad][i], b.values[quad][i]); });
}

// ---- Views ----

template <class View> DEV float4 one_by_one(const View& view, int i) { return {view.at(i), view.at(i + 1), view.at(i + 2), view.at(i + 3)}; }

template <bool ALIGNED> struct Memory {
  const float* values;
  DEV float at(int i) const { return values[i]; }
  DEV float4 quad(int i) const { return ALIGNED ? *(const float4*)(values + i) : one_by_one(*this, i); }
};

// One value that every thread has.
struct Scalar {
  float value;
  DEV float at(int) const { return value; }
};

template <int FROM_DIM, int START, int DIM, class Source> struct Sliced {
  Source source;
  DEV static int from(u32 i) { return i / DIM * FROM_DIM + START + i % DIM; }
  DEV float at(int i) const { return source.at(from(i)); }
  DEV float4 quad(int i) const {
    if constexpr ((FROM_DIM | START | DIM) % 4 == 0) return source.quad(from(i));
    else return one_by_one(*this, i);
  }
};
template <int FROM_DIM, int START, int DIM, class Source> DEV auto slice(Source source) { return Sliced<FROM_DIM, START, DIM, Source>{source}; }

template <int LEFT_DIM, int RIGHT_DIM, class Left, class Right> struct Joined {
  static constexpr u32 DIM = LEFT_DIM + RIGHT_DIM;
  Left left;
  Right right;
  DEV float at(u32 i) const { return i % DIM < LEFT_DIM ? left.at(i / DIM * LEFT_DIM + i % DIM) : right.at(i / DIM * RIGHT_DIM + i % DIM - LEFT_DIM); }
  DEV float4 quad(u32 i) const {
    if constexpr ((LEFT_DIM | RIGHT_DIM) % 4 != 0) return one_by_one(*this, i);
    else return i % DIM < LEFT_DIM ? left.quad(i / DIM * LEFT_DIM + i % DIM) : right.quad(i / DIM * RIGHT_DIM + i % DIM - LEFT_DIM);
  }
};
template <int LEFT_DIM, int RIGHT_DIM, class Left, class Right> DEV auto concat(Left left, Right right) {
  return Joined<LEFT_DIM, RIGHT_DIM, Left, Right>{left, right};
}

template <int FROM_HEADS, int FROM_DIM, int DIM, class Source> struct Repeated {
  Source source;
  DEV static int from(u32 i) { return (FROM_HEADS == 1 ? 0 : i / DIM * FROM_DIM) + (FROM_DIM == 1 ? 0 : i % DIM); }
  DEV float at(int i) const { return source.at(from(i)); }
  DEV float4 quad(int i) const {
    if constexpr (DIM % 4 != 0) return one_by_one(*this, i);
    else if constexpr (FROM_DIM == 1) return {at(i), at(i), at(i), at(i)};
    else return source.quad(from(i));
  }
};
template <int FROM_HEADS, int FROM_DIM, int DIM, class Source> DEV auto broadcast(Source source) {
  return Repeated<FROM_HEADS, FROM_DIM, DIM, Source>{source};
}

// ---- Between rows and memory ----

template <int WIDTH, class View> DEV Row<WIDTH> load(const View& view) {
  Row<WIDTH> row;
  if constexpr (WIDTH % 4) row = tabulate<WIDTH>([&](int quad, int i) { return row.holds(quad, i) ? view.at(row.index(quad, i)) : 0; });
  else
    UNROLL for (int quad = 0; quad < row.QUADS; quad++) {
      const float4 loaded = row.holds(quad) ? view.quad(row.index(quad)) : float4{};
      float* to = row.values[quad];
      to[0] = loaded.x, to[1] = loaded.y, to[2] = loaded.z, to[3] = loaded.w;
    }
  return row;
}

template <int WIDTH> DEV void store(const Row<WIDTH>& row, float* to) {
  UNROLL for (int quad = 0; quad < row.QUADS; quad++)
    if constexpr (WIDTH % 4 == 0) {
      if (row.holds(quad)) *(float4*)(to + row.index(quad)) = row.quad(quad);
    } else {
      UNROLL for (int i = 0; i < 4; i++)
        if (row.holds(quad, i)) to[row.index(quad, i)] = row.values[quad][i];
    }
}

// Lets every thread see a row.
template <int WIDTH> DEV Memory<true> to_shared(const Row<WIDTH>& row, float* scratch) {
  store(row, scratch);
  meet();
  return {scratch};
}

// Stores `row * factor` as f16 at place(head, column). Four neighbouring columns must have neighbouring places.
template <int DIM, int WIDTH, class Place> DEV void store_halves(const Row<WIDTH>& row, float factor, Place place) {
  UNROLL for (int quad = 0; quad < row.QUADS; quad++) {
    const float* x = row.values[quad];
    const u32 index = row.index(quad);
    if constexpr (DIM % 4 == 0) {
      if (row.holds(quad)) *(uint2*)place(index / DIM, index % DIM) = {halves(x[0] * factor, x[1] * factor), halves(x[2] * factor, x[3] * factor)};
    } else {
      UNROLL for (int i = 0; i < 4; i++)
        if (row.holds(quad, i)) *place((index + i) / DIM, (index + i) % DIM) = halves(x[i] * factor, 0);
    }
  }
}

// ---- Reductions ----

constexpr int lanes_sharing(int dim) { return least(32, dim / 4 & -(dim / 4)); }

// Every value replaced by the fold of its head. `reduction` in row_program.rs sizes the scratch.
template <class Fold, int DIM, int WIDTH> DEV Row<WIDTH> fold_heads(const Row<WIDTH>& x, float* scratch) {
  auto of_quad = [&](int quad) {
    auto at = [&](int i) { return x.holds(quad, i) ? x.values[quad][i] : Fold::neutral(); };
    return Fold::of(Fold::of(at(0), at(1)), Fold::of(at(2), at(3)));
  };
  auto of_scratch = [&](int first, int count) {
    float total = scratch[first];
    for (int i = 1; i < count; i++) total = Fold::of(total, scratch[first + i]);
    return total;
  };
  if constexpr (DIM == WIDTH) {
    float total = of_quad(0);
    UNROLL for (int quad = 1; quad < x.QUADS; quad++) total = Fold::of(total, of_quad(quad));
    total = across_lanes<Fold>(total);
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = total;
    meet();
    total = of_scratch(0, THREADS / 32);
    return tabulate<WIDTH>([&](int, int) { return total; });
  } else if constexpr (DIM % 4 == 0) {
    constexpr int LANES = lanes_sharing(DIM), PIECES = DIM / 4 / LANES;
    float totals[Row<WIDTH>::QUADS];
    UNROLL for (int quad = 0; quad < x.QUADS; quad++) totals[quad] = across_lanes<Fold, 1, LANES>(of_quad(quad));
    if constexpr (PIECES > 1) {
      UNROLL for (int quad = 0; quad < x.QUADS; quad++)
        if (x.holds(quad) && threadIdx.x % LANES == 0) scratch[x.index(quad) / 4 / LANES] = totals[quad];
      meet();
      UNROLL for (int quad = 0; quad < x.QUADS; quad++)
        if (x.holds(quad)) totals[quad] = of_scratch(x.index(quad) / DIM * PIECES, PIECES);
    }
    return tabulate<WIDTH>([&](int quad, int) { return totals[quad]; });
  } else {
    to_shared(x, scratch);
    return tabulate<WIDTH>([&](int quad, int i) { return x.holds(quad, i) ? of_scratch(x.index(quad, i) / DIM * DIM, DIM) : 0; });
  }
}

// `totals` is only used when there are several heads.
template <int DIM, int WIDTH> DEV auto sum(const Row<WIDTH>& x, float* scratch, float* totals) {
  const Row<WIDTH> folded = fold_heads<Add, DIM>(x, scratch);
  if constexpr (DIM == WIDTH) return Scalar{folded.values[0][0]};
  else return slice<DIM, 0, 1>(to_shared(folded, totals));
}

template <int DIM, int WIDTH> DEV Row<WIDTH> rms_norm(const Row<WIDTH>& x, float epsilon, float* scratch) {
  const Row<WIDTH> squares = fold_heads<Add, DIM>(map(x, [](float value) { return value * value; }), scratch);
  return zip(x, squares, [&](float value, float total) { return value * rsqrtf(total * (1.f / DIM) + epsilon); });
}

template <int DIM, int WIDTH> DEV Row<WIDTH> softmax(const Row<WIDTH>& x, float* scratch, float* more_scratch) {
  const Row<WIDTH> powers = zip(x, fold_heads<Max, DIM>(x, scratch), [](float value, float top) { return __expf(value - top); });
  return zip(powers, fold_heads<Add, DIM>(powers, more_scratch), [](float power, float total) { return __fdividef(power, total); });
}

// Each head is padded to PADDED_DIM with zeros. If SCALED, the row gets the power of two that suits f16 best.
template <int DIM, int PADDED_DIM, bool SCALED, int WIDTH>
DEV void store_operand(const Row<WIDTH>& x, const Operand& to, int row, float* scratch) {
  constexpr int HEADS = WIDTH / DIM, PADDING = PADDED_DIM - DIM;
  float scale = OPERAND_SCALE;
  if constexpr (SCALED) {
    const float top = fold_heads<Max, WIDTH>(map(x, [](float value) { return fabsf(value); }), scratch).values[0][0];
    scale = __uint_as_float(__float_as_uint(fmaxf(top, 0x1p-60f)) & 0x7f800000) * 0x1p-10f;
  }
  if (to.scales && !threadIdx.x) to.scales[row] = scale;
  auto place = [&](int head, int column) { return to.at<HEADS * PADDED_DIM>(row, head * PADDED_DIM + column); };
  store_halves<DIM>(x, __uint_as_float(0x7f000000 - __float_as_uint(scale)), place);
  if constexpr (PADDING > 0)
    for (int i = threadIdx.x; i < HEADS * PADDING; i += THREADS) *place(i / PADDING, DIM + i % PADDING) = 0;
}

// ---- Positions and caches ----

// The cosines, then the sines. They depend on no earlier kernel.
template <int PAIRS> DEV Memory<PAIRS % 4 == 0> rope_cos_sin(const float* frequencies, float magnitude, int position, float* scratch) {
  for (int pair = threadIdx.x; pair < PAIRS; pair += THREADS) {
    // Whole turns are removed with 2 pi in two pieces, as the hardware's sine is only exact near zero.
    const float angle = __fmul_rn(position, frequencies[pair]), turns = rintf(angle * 0.159154943f);
    const float rest = fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
    scratch[pair] = __cosf(rest) * magnitude, scratch[PAIRS + pair] = __sinf(rest) * magnitude;
  }
  meet();
  return {scratch};
}

template <int DIM, int START, int PAIRS, bool ADJACENT, class Source, class Turns> struct Turned {
  Source source;
  Turns turns;
  DEV float at(u32 i) const {
    const u32 within = i % DIM - START;
    if (within >= 2 * PAIRS) return source.at(i);
    const int pair = ADJACENT ? within / 2 : within % PAIRS, apart = ADJACENT ? 1 : PAIRS;
    const bool second = ADJACENT ? within % 2 : within >= PAIRS;
    return source.at(i) * turns.at(pair) + (second ? source.at(i - apart) : -source.at(i + apart)) * turns.at(PAIRS + pair);
  }
  DEV float4 quad(u32 i) const {
    if constexpr ((DIM | START | PAIRS) % 4 != 0) return one_by_one(*this, i);
    else {
      const u32 within = i % DIM - START;
      const float4 x = source.quad(i);
      if ((START > 0 || 2 * PAIRS < DIM) && within >= 2 * PAIRS) return x;
      if constexpr (ADJACENT) {
        const int pair = within / 2;
        const float c0 = turns.at(pair), c1 = turns.at(pair + 1), s0 = turns.at(PAIRS + pair), s1 = turns.at(PAIRS + pair + 1);
        return {x.x * c0 - x.y * s0, x.y * c0 + x.x * s0, x.z * c1 - x.w * s1, x.w * c1 + x.z * s1};
      } else {
        const float sign = within < PAIRS ? -1 : 1;
        const float4 y = source.quad(within < PAIRS ? i + PAIRS : i - PAIRS);
        const float4 c = turns.quad(within % PAIRS), s = turns.quad(PAIRS + within % PAIRS);
        return {x.x * c.x + sign * y.x * s.x, x.y * c.y + sign * y.y * s.y, x.z * c.z + sign * y.z * s.z, x.w * c.w + sign * y.w * s.w};
      }
    }
  }
};
template <int DIM, int START, int PAIRS, bool ADJACENT, class Source, class Turns> DEV auto rope(Source source, Turns turns) {
  return Turned<DIM, START, PAIRS, ADJACENT, Source, Turns>{source, turns};
}

// A cache is [page][KV head], and then, counted in u16:
//   [position in the page][ENTRY]   the key, then the value unless it is latent; each as f16, or as Q8_0's quants plus 128
//   [SCALES][position in the page]  the f16 scale of each block of 32 quants
template <int KV_HEADS, int ENTRY, int SCALES> DEV u16* cache_entry(u16* cache, const PageTable& table, const RowInfo& info) {
  const u64 before = table.page(info.table, info.position) * KV_HEADS * PAGE_TOKENS;
  return cache + (before + info.position % PAGE_TOKENS) * ENTRY + before * SCALES;
}
template <int DIM, int ENTRY, int SCALES, int WIDTH> DEV void append(const Row<WIDTH>& x, u16* entry) {
  store_halves<DIM>(x, 1, [&](int head, int column) { return entry + head * (PAGE_TOKENS * (ENTRY + SCALES)) + column; });
}
template <int DIM, int ENTRY, int SCALES, int START, int FIRST_SCALE, int WIDTH> DEV void append_q8(const Row<WIDTH>& x, u16* entry, u32 position) {
  // Values saturate, so that they can be read back as f16.
  constexpr float LARGEST = 127 * 512;
  const int slot = position % PAGE_TOKENS, scales_at = (PAGE_TOKENS - slot) * ENTRY + FIRST_SCALE * PAGE_TOKENS + slot;
  UNROLL for (int quad = 0; quad < x.QUADS; quad++) {
    const float* four = x.values[quad];
    // Eight lanes hold a block.
    const float top = across_lanes<Max, 1, 8>(fmaxf(fmaxf(fabsf(four[0]), fabsf(four[1])), fmaxf(fabsf(four[2]), fabsf(four[3]))));
    const float scale = (top < LARGEST ? top : LARGEST) / 127, inverse = scale > 0 ? 1 / scale : 0;
    u32 quants = 0;
    UNROLL for (int i = 0; i < 4; i++) {
      const int size = min(int(__fmul_rn(fabsf(four[i]), inverse) + 0.5f), 127);
      quants |= u32(four[i] < 0 ? 128 - size : 128 + size) << 8 * i;
    }
    if (!x.holds(quad)) continue;
    const u32 index = x.index(quad), column = index % DIM;
    u16* own = entry + index / DIM * (PAGE_TOKENS * (ENTRY + SCALES));
    *(u32*)(own + START + column / 2) = quants;
    if (column % 32 == 0) own[scales_at + column / 32 * PAGE_TOKENS] = halves(scale, 0);
  }
}

// ---- Routing ----

template <int COUNT, int K, class View> DEV Row<K> top_k(const View& scores) {
  constexpr int EACH = ceil_div(COUNT, 32);
  const int lane = threadIdx.x % 32;
  Row<K> places{};
  if (4 * (threadIdx.x - lane) >= K) return places;
  // Keys order as the scores do, NaN somewhere among them, and are never 0, which marks the chosen.
  u32 keys[EACH];
  UNROLL for (int i = 0; i < EACH; i++) {
    const u32 bits = __float_as_uint(32 * i + lane < COUNT ? scores.at(32 * i + lane) + 0.f : 0);
    keys[i] = 32 * i + lane >= COUNT ? 0 : bits == ~0u ? 1 : bits >> 31 ? ~bits : bits | 1u << 31;
  }
  UNROLL for (int rank = 0; rank < K; rank++) {
    u32 best = 0, earliness = 0;
    UNROLL for (int i = 0; i < EACH; i++)
      if (keys[i] > best) best = keys[i], earliness = ~(32 * i + lane);
    const u32 place = ~__reduce_max_sync(~0u, best == __reduce_max_sync(~0u, best) ? earliness : 0);
    UNROLL for (int i = 0; i < EACH; i++)
      if (32 * i + lane == place) keys[i] = 0;
    if (rank / 4 % THREADS == threadIdx.x) places.values[rank / 4 / THREADS][rank % 4] = place;
  }
  return places;
}

template <int K, class View> DEV Row<K> take(const View& values, const Row<K>& places) {
  return tabulate<K>([&](int quad, int i) { return places.holds(quad, i) ? values.at(int(places.values[quad][i])) : 0; });
}

template <int HEADS, int DIM, int HEAD = 0, class View, class Weights> DEV Row<DIM> mix(const View& x, const Weights& weights) {
  const Row<DIM> head = load<DIM>(slice<HEADS * DIM, HEAD * DIM, DIM>(x));
  const float weight = weights.at(HEAD);
  if constexpr (HEAD + 1 == HEADS) return map(head, [&](float value) { return value * weight; });
  else return zip(head, mix<HEADS, DIM, HEAD + 1>(x, weights), [&](float value, float rest) { return value * weight + rest; });
}

// ---- Products that are too small for a launch. Their weights are plain f32. ----

template <int ROWS, int COLUMNS, class View> DEV Row<ROWS> narrow_matmul(const View& x, const float* weights) {
  return tabulate<ROWS>([&](int quad, int i) {
    float total = 0;
    if (Row<ROWS>::holds(quad, i))
      UNROLL for (int k = 0; k < COLUMNS; k++) total += x.at(k) * weights[Row<ROWS>::index(quad, i) * COLUMNS + k];
    return total;
  });
}

// Sums that the warps left in scratch, added when they are read.
struct WarpSums {
  const float* scratch;
  DEV float at(int row) const {
    float total = 0;
    UNROLL for (int warp = 0; warp < THREADS / 32; warp++) total += scratch[32 * row + warp];
    return total;
  }
  DEV float4 quad(int i) const { return one_by_one(*this, i); }
};
template <int ROWS, int COLUMNS> DEV WarpSums short_matmul(const Row<COLUMNS>& x, const float* weights, float* scratch) {
  float totals[ROWS] = {};
  UNROLL for (int row = 0; row < ROWS; row++) {
    const Row<COLUMNS> factors = load<COLUMNS>(Memory<COLUMNS % 4 == 0>{weights + row * COLUMNS});
    UNROLL for (int quad = 0; quad < x.QUADS; quad++)
      UNROLL for (int i = 0; i < 4; i++) totals[row] += x.holds(quad, i) ? x.values[quad][i] * factors.values[quad][i] : 0;
  }
  UNROLL for (int row = 0; row < ROWS; row++) totals[row] = across_lanes<Add>(totals[row]);
  UNROLL for (int row = 0; row < ROWS; row++)
    if (threadIdx.x % 32 == 0) scratch[32 * row + threadIdx.x / 32] = totals[row];
  meet();
  return {scratch};
}
