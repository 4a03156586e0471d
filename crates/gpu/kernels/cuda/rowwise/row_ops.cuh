// Row-wise operations: elementwise functions, norms, softmax, RoPE, KV cache writes and MoE routing. One
// block works on one row. A row program is a generated sequence of calls to these functions, which fuses
// them; it runs as a kernel of its own (rowwise.cu) or as the prologue of another.
//
// A Row is spread over the block's registers in vectors of four consecutive values. A view is any type with
// random access to a row's values: at(i), and vec(i) for the four values from a multiple of four. A row of
// WIDTH values consists of heads of DIM values.
#pragma once
#include "common/common.cuh"

// A row program can report that it has requested its inputs, and which experts it has chosen.
struct NoHook {
  template <class... Values> DEV void operator()(const Values&...) const {}
};

template <int WIDTH> struct Row {
  static constexpr int VECS = ceil_div(WIDTH, 4 * THREADS);
  float values[VECS][4];

  DEV static int index(int vec, int i = 0) { return 4 * (threadIdx.x + vec * THREADS) + i; }
  DEV static bool in_bounds(int vec, int i = 0) {
    return 4 * (vec + 1) * THREADS <= WIDTH || index(vec, WIDTH % 4 ? i : 0) < WIDTH;
  }
  DEV float4 vec(int at) const { return {values[at][0], values[at][1], values[at][2], values[at][3]}; }
};

// Builds a row from value(vec, i).
template <int WIDTH, class Value> DEV Row<WIDTH> tabulate(Value value) {
  Row<WIDTH> row;
  UNROLL
  for (int vec = 0; vec < row.VECS; vec++) {
    UNROLL
    for (int i = 0; i < 4; i++) row.values[vec][i] = value(vec, i);
  }
  return row;
}
template <int WIDTH, class Function> DEV Row<WIDTH> map(const Row<WIDTH>& x, Function function) {
  return tabulate<WIDTH>([&](int vec, int i) { return function(x.values[vec][i]); });
}
template <int WIDTH, class Function>
DEV Row<WIDTH> zip(const Row<WIDTH>& a, const Row<WIDTH>& b, Function function) {
  return tabulate<WIDTH>([&](int vec, int i) { return function(a.values[vec][i], b.values[vec][i]); });
}

// ---- Views ----

template <class View> DEV float4 gather4(const View& view, int i) {
  return {view.at(i), view.at(i + 1), view.at(i + 2), view.at(i + 3)};
}

template <bool ALIGNED> struct Memory {
  const float* values;
  DEV float at(int i) const { return values[i]; }
  DEV float4 vec(int i) const { return ALIGNED ? *(const float4*)(values + i) : gather4(*this, i); }
};

// A single value that every thread holds.
struct Scalar {
  float value;
  DEV float at(int) const { return value; }
};

template <int FROM_DIM, int START, int DIM, class Source> struct Sliced {
  Source source;
  DEV static int from(u32 i) { return i / DIM * FROM_DIM + START + i % DIM; }
  DEV float at(int i) const { return source.at(from(i)); }
  DEV float4 vec(int i) const {
    if constexpr ((FROM_DIM | START | DIM) % 4 == 0) return source.vec(from(i));
    else return gather4(*this, i);
  }
};
template <int FROM_DIM, int START, int DIM, class Source> DEV auto slice(Source source) {
  return Sliced<FROM_DIM, START, DIM, Source>{source};
}

template <int LEFT_DIM, int RIGHT_DIM, class Left, class Right> struct Concatenated {
  static constexpr u32 DIM = LEFT_DIM + RIGHT_DIM;
  Left left;
  Right right;
  DEV float at(u32 i) const {
    return i % DIM < LEFT_DIM ? left.at(i / DIM * LEFT_DIM + i % DIM)
                              : right.at(i / DIM * RIGHT_DIM + i % DIM - LEFT_DIM);
  }
  DEV float4 vec(u32 i) const {
    if constexpr ((LEFT_DIM | RIGHT_DIM) % 4 != 0) return gather4(*this, i);
    else
      return i % DIM < LEFT_DIM ? left.vec(i / DIM * LEFT_DIM + i % DIM)
                                : right.vec(i / DIM * RIGHT_DIM + i % DIM - LEFT_DIM);
  }
};
template <int LEFT_DIM, int RIGHT_DIM, class Left, class Right> DEV auto concat(Left left, Right right) {
  return Concatenated<LEFT_DIM, RIGHT_DIM, Left, Right>{left, right};
}

template <int FROM_HEADS, int FROM_DIM, int DIM, class Source> struct Broadcasted {
  Source source;
  DEV static int from(u32 i) {
    return (FROM_HEADS == 1 ? 0 : i / DIM * FROM_DIM) + (FROM_DIM == 1 ? 0 : i % DIM);
  }
  DEV float at(int i) const { return source.at(from(i)); }
  DEV float4 vec(int i) const {
    if constexpr (DIM % 4 != 0) return gather4(*this, i);
    else if constexpr (FROM_DIM == 1) return {at(i), at(i), at(i), at(i)};
    else return source.vec(from(i));
  }
};
template <int FROM_HEADS, int FROM_DIM, int DIM, class Source> DEV auto broadcast(Source source) {
  return Broadcasted<FROM_HEADS, FROM_DIM, DIM, Source>{source};
}

// Head h is row indices[h] of a table with ROWS rows. The indices of a padding row may be anything.
template <int ROWS, int DIM, class Indices> struct Gathered {
  Memory<DIM % 4 == 0> table;
  Indices indices;
  DEV int from(u32 i) const { return min(max(int(indices.at(i / DIM)), 0), ROWS - 1) * DIM + i % DIM; }
  DEV float at(int i) const { return table.at(from(i)); }
  DEV float4 vec(int i) const { return DIM % 4 ? gather4(*this, i) : table.vec(from(i)); }
};
template <int ROWS, int DIM, class Indices> DEV auto gather(const float* table, Indices indices) {
  return Gathered<ROWS, DIM, Indices>{{table}, indices};
}

// ---- Loads and stores ----

template <int WIDTH, class View> DEV Row<WIDTH> load(const View& view) {
  Row<WIDTH> row;
  if constexpr (WIDTH % 4)
    row = tabulate<WIDTH>(
        [&](int vec, int i) { return row.in_bounds(vec, i) ? view.at(row.index(vec, i)) : 0; });
  else {
    UNROLL
    for (int vec = 0; vec < row.VECS; vec++) {
      const float4 loaded = row.in_bounds(vec) ? view.vec(row.index(vec)) : float4{};
      float* to = row.values[vec];
      to[0] = loaded.x, to[1] = loaded.y, to[2] = loaded.z, to[3] = loaded.w;
    }
  }
  return row;
}

template <int WIDTH> DEV void store(const Row<WIDTH>& row, float* to) {
  UNROLL
  for (int vec = 0; vec < row.VECS; vec++)
    if constexpr (WIDTH % 4 == 0) {
      if (row.in_bounds(vec)) *(float4*)(to + row.index(vec)) = row.vec(vec);
    } else {
      UNROLL
      for (int i = 0; i < 4; i++)
        if (row.in_bounds(vec, i)) to[row.index(vec, i)] = row.values[vec][i];
    }
}

// Stores a row in scratch, so that every thread can read all of it. Scratch is shared memory while that
// lasts, and then global memory, which the barrier orders within the block just as well.
template <int WIDTH> DEV Memory<true> to_shared(const Row<WIDTH>& row, float* scratch) {
  store(row, scratch);
  sync_consumers();
  return {scratch};
}

// Stores `row * factor` as f16 at address(head, column). Four consecutive columns must be contiguous there.
template <int DIM, int WIDTH, class Address>
DEV void store_f16(const Row<WIDTH>& row, float factor, Address address) {
  UNROLL
  for (int vec = 0; vec < row.VECS; vec++) {
    const float* x = row.values[vec];
    const u32 index = row.index(vec);
    if constexpr (DIM % 4 == 0) {
      if (row.in_bounds(vec))
        *(uint2*)address(index / DIM, index % DIM) = {pack_half2(x[0] * factor, x[1] * factor),
                                                      pack_half2(x[2] * factor, x[3] * factor)};
    } else {
      UNROLL
      for (int i = 0; i < 4; i++)
        if (row.in_bounds(vec, i))
          *address((index + i) / DIM, (index + i) % DIM) = pack_half2(x[i] * factor, 0);
    }
  }
}

// ---- Reductions ----

// The lanes that reduce part of a head by shuffles: the largest power of two that divides dim / 4, up to 32.
constexpr int reduction_lanes(int dim) { return const_min(32, dim / 4 & -(dim / 4)); }

// Replaces every value by the reduction of its head. row_program.rs sizes the scratch to match.
template <class Op, int DIM, int WIDTH> DEV Row<WIDTH> reduce_heads(const Row<WIDTH>& x, float* scratch) {
  auto reduce_vec = [&](int vec) {
    auto at = [&](int i) { return x.in_bounds(vec, i) ? x.values[vec][i] : Op::identity(); };
    return Op::apply(Op::apply(at(0), at(1)), Op::apply(at(2), at(3)));
  };
  auto reduce_scratch = [&](int first, int count) {
    float total = scratch[first];
    for (int i = 1; i < count; i++) total = Op::apply(total, scratch[first + i]);
    return total;
  };
  if constexpr (DIM == WIDTH) {
    float total = reduce_vec(0);
    UNROLL
    for (int vec = 1; vec < x.VECS; vec++) total = Op::apply(total, reduce_vec(vec));
    total = warp_reduce<Op>(total);
    if (threadIdx.x % 32 == 0) scratch[threadIdx.x / 32] = total;
    sync_consumers();
    total = reduce_scratch(0, THREADS / 32);
    return tabulate<WIDTH>([&](int, int) { return total; });
  } else if constexpr (DIM % 4 == 0) {
    constexpr int LANES = reduction_lanes(DIM), PIECES = DIM / 4 / LANES;
    float totals[Row<WIDTH>::VECS];
    UNROLL
    for (int vec = 0; vec < x.VECS; vec++) totals[vec] = warp_reduce<Op, 1, LANES>(reduce_vec(vec));
    if constexpr (PIECES > 1) {
      UNROLL
      for (int vec = 0; vec < x.VECS; vec++)
        if (x.in_bounds(vec) && threadIdx.x % LANES == 0) scratch[x.index(vec) / 4 / LANES] = totals[vec];
      sync_consumers();
      UNROLL
      for (int vec = 0; vec < x.VECS; vec++)
        if (x.in_bounds(vec)) totals[vec] = reduce_scratch(x.index(vec) / DIM * PIECES, PIECES);
    }
    return tabulate<WIDTH>([&](int vec, int) { return totals[vec]; });
  } else {
    to_shared(x, scratch);
    return tabulate<WIDTH>([&](int vec, int i) {
      return x.in_bounds(vec, i) ? reduce_scratch(x.index(vec, i) / DIM * DIM, DIM) : 0;
    });
  }
}

// A view of each head's sum. `totals` is used only when there are several heads.
template <int DIM, int WIDTH> DEV auto sum(const Row<WIDTH>& x, float* scratch, float* totals) {
  const Row<WIDTH> reduced = reduce_heads<Add, DIM>(x, scratch);
  if constexpr (DIM == WIDTH) return Scalar{reduced.values[0][0]};
  else return slice<DIM, 0, 1>(to_shared(reduced, totals));
}

template <int DIM, int WIDTH> DEV Row<WIDTH> rms_norm(const Row<WIDTH>& x, float epsilon, float* scratch) {
  const Row<WIDTH> squares =
      reduce_heads<Add, DIM>(map(x, [](float value) { return value * value; }), scratch);
  return zip(x, squares,
             [&](float value, float total) { return value * rsqrtf(total * (1.f / DIM) + epsilon); });
}

template <int DIM, int WIDTH>
DEV Row<WIDTH> softmax(const Row<WIDTH>& x, float* scratch, float* more_scratch) {
  const Row<WIDTH> exps = zip(x, reduce_heads<Max, DIM>(x, scratch),
                              [](float value, float row_max) { return __expf(value - row_max); });
  return zip(exps, reduce_heads<Add, DIM>(exps, more_scratch),
             [](float e, float total) { return __fdividef(e, total); });
}

// Stores a row in a GEMM's operand, padding each head to PADDED_DIM with zeros. If SCALED, the row has a
// scale of its own.
template <int DIM, int PADDED_DIM, bool SCALED, int WIDTH>
DEV void store_operand(const Row<WIDTH>& x, const Operand& to, int row, float* scratch) {
  constexpr int HEADS = WIDTH / DIM, PADDING = PADDED_DIM - DIM;
  float scale = OPERAND_SCALE;
  if constexpr (SCALED) {
    const float amax =
        reduce_heads<Max, WIDTH>(map(x, [](float value) { return fabsf(value); }), scratch).values[0][0];
    scale = operand_scale(amax);
  }
  if (to.scales && !threadIdx.x) to.scales[row] = scale;
  auto address = [&](int head, int column) {
    return to.at<HEADS * PADDED_DIM>(row, head * PADDED_DIM + column);
  };
  store_f16<DIM>(x, __uint_as_float(0x7f000000 - __float_as_uint(scale)), address);
  if constexpr (PADDING > 0)
    for (int i = threadIdx.x; i < HEADS * PADDING; i += THREADS) *address(i / PADDING, DIM + i % PADDING) = 0;
}

// ---- RoPE and the KV cache ----

// Computes a position's cosines, followed by its sines. They depend on no earlier kernel.
template <int PAIRS>
DEV Memory<PAIRS % 4 == 0> rope_cos_sin(const float* frequencies, float magnitude, int position,
                                        float* scratch) {
  for (int pair = threadIdx.x; pair < PAIRS; pair += THREADS) {
    // Range reduction, with 2 pi split into two floats. The hardware's sine is accurate only near zero.
    const float angle = __fmul_rn(position, frequencies[pair]), periods = rintf(angle * 0.159154943f);
    const float reduced = fmaf(periods, 1.74845553e-7f, fmaf(periods, -6.28318548f, angle));
    scratch[pair] = __cosf(reduced) * magnitude, scratch[PAIRS + pair] = __sinf(reduced) * magnitude;
  }
  sync_consumers();
  return {scratch};
}

// Rotates PAIRS pairs of each head, from column START on. A pair is two ADJACENT values, or else two that are
// PAIRS apart (NeoX style).
template <int DIM, int START, int PAIRS, bool ADJACENT, class Source, class CosSin> struct Rotated {
  Source source;
  CosSin cos_sin;
  DEV float at(u32 i) const {
    const u32 within = i % DIM - START;
    if (within >= 2 * PAIRS) return source.at(i);
    const int pair = ADJACENT ? within / 2 : within % PAIRS, distance = ADJACENT ? 1 : PAIRS;
    const bool second = ADJACENT ? within % 2 : within >= PAIRS;
    return source.at(i) * cos_sin.at(pair) +
           (second ? source.at(i - distance) : -source.at(i + distance)) * cos_sin.at(PAIRS + pair);
  }
  DEV float4 vec(u32 i) const {
    if constexpr ((DIM | START | PAIRS) % 4 != 0) return gather4(*this, i);
    else {
      const u32 within = i % DIM - START;
      const float4 x = source.vec(i);
      if ((START > 0 || 2 * PAIRS < DIM) && within >= 2 * PAIRS) return x;
      if constexpr (ADJACENT) {
        const int pair = within / 2;
        const float c0 = cos_sin.at(pair);
        const float c1 = cos_sin.at(pair + 1);
        const float s0 = cos_sin.at(PAIRS + pair);
        const float s1 = cos_sin.at(PAIRS + pair + 1);
        return {x.x * c0 - x.y * s0, x.y * c0 + x.x * s0, x.z * c1 - x.w * s1, x.w * c1 + x.z * s1};
      } else {
        const float sign = within < PAIRS ? -1 : 1;
        const float4 y = source.vec(within < PAIRS ? i + PAIRS : i - PAIRS);
        const float4 c = cos_sin.vec(within % PAIRS), s = cos_sin.vec(PAIRS + within % PAIRS);
        return {x.x * c.x + sign * y.x * s.x, x.y * c.y + sign * y.y * s.y, x.z * c.z + sign * y.z * s.z,
                x.w * c.w + sign * y.w * s.w};
      }
    }
  }
};
template <int DIM, int START, int PAIRS, bool ADJACENT, class Source, class CosSin>
DEV auto rope(Source source, CosSin cos_sin) {
  return Rotated<DIM, START, PAIRS, ADJACENT, Source, CosSin>{source, cos_sin};
}

// The Walsh-Hadamard transform of every SIZE values, times `factor`. They lie within one warp.
template <int SIZE, int WIDTH> DEV Row<WIDTH> hadamard(Row<WIDTH> x, float factor) {
  UNROLL
  for (int distance = 1; distance < SIZE; distance *= 2) {
    x = tabulate<WIDTH>([&](int vec, int i) {
      const float own = x.values[vec][i];
      const float other =
          distance < 4 ? x.values[vec][(i ^ distance) % 4] : __shfl_xor_sync(~0u, own, distance / 4);
      return other + (x.index(vec, i) & distance ? -own : own);
    });
  }
  return map(x, [&](float sum) { return sum * factor; });
}

// The paged KV cache is [page][KV head], and within that, in units of u16:
//   [position in the page][ENTRY]   the key, then the value (except with MLA); each as f16, as Q8_0 quants
//                                   plus 128, or as Q4_0 quants plus 8
//   [SCALES][position in the page]  the f16 scale of each block of 32 quants
// Returns the row's entry for the first KV head.
template <int KV_HEADS, int ENTRY, int SCALES>
DEV u16* cache_entry(u16* cache, const PageTable& table, const RowInfo& info) {
  const u64 before = table.page(info.table, info.position) * KV_HEADS * PAGE_TOKENS;
  return cache + (before + info.position % PAGE_TOKENS) * ENTRY + before * SCALES;
}
template <int DIM, int ENTRY, int SCALES, int WIDTH> DEV void append(const Row<WIDTH>& x, u16* entry) {
  store_f16<DIM>(
      x, 1, [&](int head, int column) { return entry + head * (PAGE_TOKENS * (ENTRY + SCALES)) + column; });
}

// Rounds to bf16. Tensor cores then get the values as f16, with the range of an operand.
template <int WIDTH> DEV Row<WIDTH> as_bf16(const Row<WIDTH>& x) {
  return map(x, [](float value) {
    const u32 bits = __float_as_uint(value), rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
    return (value == value ? __uint_as_float(rounded) : value) / OPERAND_SCALE;
  });
}

// The quantized types of a cache. Eight lanes hold one block, whose largest magnitude is `amax`. Values
// saturate at MAX_CACHED, so that they can be dequantized to f16.
constexpr float MAX_CACHED = 127 * 512;
struct CachedQ8_0 {
  using Quants = u32;
  DEV static float scale(const float*, float amax) { return (amax < MAX_CACHED ? amax : MAX_CACHED) / 127; }
  DEV static u32 quant(float scaled) {
    const int magnitude = min(int(fabsf(scaled) + 0.5f), 127);
    return scaled < 0 ? 128 - magnitude : 128 + magnitude;
  }
};
struct CachedQ4_0 {
  using Quants = u16;
  // The first value of that magnitude becomes -8. Its sign is the low bit of the largest rank.
  DEV static float scale(const float* values, float amax) {
    float rank = 0;
    UNROLL
    for (int i = 3; i >= 0; i--)
      if (fabsf(values[i]) == amax) rank = 2 * (8 - threadIdx.x % 8) + (values[i] < 0);
    const float magnitude = (amax < MAX_CACHED ? amax : MAX_CACHED) / 8;
    return int(warp_reduce<Max, 1, 8>(rank)) % 2 ? magnitude : -magnitude;
  }
  DEV static u32 quant(float scaled) { return min(max(int(scaled + 8.5f), 0), 15); }
};

template <class Type, int DIM, int ENTRY, int SCALES, int START, int FIRST_SCALE, int WIDTH>
DEV void append_quantized(const Row<WIDTH>& x, u16* entry, u32 position) {
  using Quants = typename Type::Quants;
  const int slot = position % PAGE_TOKENS;
  const int scales_offset = (PAGE_TOKENS - slot) * ENTRY + FIRST_SCALE * PAGE_TOKENS + slot;
  UNROLL
  for (int vec = 0; vec < x.VECS; vec++) {
    const float* values = x.values[vec];
    const float amax = warp_reduce<Max, 1, 8>(
        fmaxf(fmaxf(fabsf(values[0]), fabsf(values[1])), fmaxf(fabsf(values[2]), fabsf(values[3]))));
    const float scale = Type::scale(values, amax), inverse = scale != 0 ? 1 / scale : 0;
    u32 quants = 0;
    UNROLL
    for (int i = 0; i < 4; i++)
      quants |= Type::quant(__fmul_rn(values[i], inverse)) << 2 * sizeof(Quants) * i;
    if (!x.in_bounds(vec)) continue;
    const u32 index = x.index(vec), column = index % DIM;
    u16* head_entry = entry + index / DIM * (PAGE_TOKENS * (ENTRY + SCALES));
    ((Quants*)(head_entry + START))[column / 4] = quants;
    if (column % 32 == 0) head_entry[scales_offset + column / 32 * PAGE_TOKENS] = pack_half2(scale, 0);
  }
}

// ---- MoE routing ----

// The indices of the K largest of COUNT scores, largest first. Ties go to the lower index.
template <int COUNT, int K, class View> DEV Row<K> top_k(const View& scores) {
  constexpr int PER_LANE = ceil_div(COUNT, 32);
  const int lane = threadIdx.x % 32;
  Row<K> indices{};
  if (4 * (threadIdx.x - lane) >= K) return indices;
  // Keys are integers that sort like the scores, with NaN somewhere among them. No score has the key 0, which
  // marks those that are already chosen.
  u32 keys[PER_LANE];
  UNROLL
  for (int i = 0; i < PER_LANE; i++) {
    const u32 bits = __float_as_uint(32 * i + lane < COUNT ? scores.at(32 * i + lane) + 0.f : 0);
    keys[i] = 32 * i + lane >= COUNT ? 0 : bits == ~0u ? 1 : bits >> 31 ? ~bits : bits | 1u << 31;
  }
  UNROLL
  for (int rank = 0; rank < K; rank++) {
    u32 best = 0, inverted_index = 0;
    UNROLL
    for (int i = 0; i < PER_LANE; i++)
      if (keys[i] > best) best = keys[i], inverted_index = ~(32 * i + lane);
    const u32 winner = ~__reduce_max_sync(~0u, best == __reduce_max_sync(~0u, best) ? inverted_index : 0);
    UNROLL
    for (int i = 0; i < PER_LANE; i++)
      if (32 * i + lane == winner) keys[i] = 0;
    if (rank / 4 % THREADS == threadIdx.x) indices.values[rank / 4 / THREADS][rank % 4] = winner;
  }
  return indices;
}

// For each value, how many of its head's are larger, or are equal and come earlier.
template <int WIDTH, int DIM, class View> DEV Row<WIDTH> rank(const View& x) {
  return tabulate<WIDTH>([&](int vec, int i) {
    int count = 0;
    if (Row<WIDTH>::in_bounds(vec, i)) {
      const int index = Row<WIDTH>::index(vec, i), first = index / DIM * DIM;
      const float own = x.at(index);
      for (int other = first; other < first + DIM; other++)
        count += other < index ? x.at(other) >= own : x.at(other) > own;
    }
    return float(count);
  });
}

// Gathers the values at `indices`.
template <int K, class View> DEV Row<K> take(const View& values, const Row<K>& indices) {
  return tabulate<K>(
      [&](int vec, int i) { return indices.in_bounds(vec, i) ? values.at(int(indices.values[vec][i])) : 0; });
}

// The weighted sum of the heads, which combines the outputs of the chosen experts.
template <int HEAD = 0, class Weights, int DIM, class... Rest>
DEV Row<DIM> mix(const Weights& weights, const Row<DIM>& head, const Rest&... others) {
  const float weight = weights.at(HEAD);
  if constexpr (sizeof...(Rest) == 0) return map(head, [&](float value) { return value * weight; });
  else
    return zip(head, mix<HEAD + 1>(weights, others...),
               [&](float value, float rest) { return value * weight + rest; });
}

// ---- Matrix-vector products that are too small for a launch of their own, with plain f32 weights ----

// For few columns: each thread computes whole outputs.
template <int ROWS, int COLUMNS, class View>
DEV Row<ROWS> narrow_matmul(const View& x, const float* weights) {
  return tabulate<ROWS>([&](int vec, int i) {
    float total = 0;
    if (Row<ROWS>::in_bounds(vec, i)) {
      UNROLL
      for (int k = 0; k < COLUMNS; k++) total += x.at(k) * weights[Row<ROWS>::index(vec, i) * COLUMNS + k];
    }
    return total;
  });
}

// A view of the partial sums that the warps left in scratch, which adds them up when it is read.
struct WarpSums {
  const float* scratch;
  DEV float at(int row) const {
    float total = 0;
    UNROLL
    for (int warp = 0; warp < THREADS / 32; warp++) total += scratch[32 * row + warp];
    return total;
  }
  DEV float4 vec(int i) const { return gather4(*this, i); }
};
// For few rows: the whole block computes each output.
template <int ROWS, int COLUMNS>
DEV WarpSums short_matmul(const Row<COLUMNS>& x, const float* weights, float* scratch) {
  float totals[ROWS] = {};
  UNROLL
  for (int row = 0; row < ROWS; row++) {
    const Row<COLUMNS> row_weights = load<COLUMNS>(Memory<COLUMNS % 4 == 0>{weights + row * COLUMNS});
    UNROLL
    for (int vec = 0; vec < x.VECS; vec++) {
      UNROLL
      for (int i = 0; i < 4; i++)
        totals[row] += x.in_bounds(vec, i) ? x.values[vec][i] * row_weights.values[vec][i] : 0;
    }
  }
  UNROLL
  for (int row = 0; row < ROWS; row++) totals[row] = warp_reduce<Add>(totals[row]);
  UNROLL
  for (int row = 0; row < ROWS; row++)
    if (threadIdx.x % 32 == 0) scratch[32 * row + threadIdx.x / 32] = totals[row];
  sync_consumers();
  return {scratch};
}
