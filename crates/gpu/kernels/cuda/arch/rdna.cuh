// WMMA's tiles, and ptx.cuh's portable primitives on top of them. The emulation runs this file as it is.
//
// A product is sums[row][column] += the dot product of a row and a column, for 16 of each with 16 terms. Rows are
// WMMA's B and columns its A, so that a lane's eight sums are all of one row, and can be the next product's terms.
#pragma once

// A lane's share of 16 rows, or of 16 columns.
struct Factor {
  u32 words[RDNA == 3 ? 8 : 4];
};
DEV void multiply_tile(float* sums, const Factor& rows, const Factor& columns) { wmma(sums, columns.words, rows.words); }

// Ends a stretch of work on some sums. Left alone, the compiler starts with the loads of all stretches, and runs out of registers.
DEV void settle(float* sums, int count) {
  UNROLL for (int i = 0; i < count; i += 8) pin_tile(sums + i);
}

DEV int wave_half() { return threadIdx.x / 16 % 2; }
// The row whose terms a lane gives, and whose sums it gets.
DEV int own_row() { return threadIdx.x % 16; }

// Transposes two values of two lanes.
template <int LANES_APART, class T> DEV void trade(T& first, T& second) {
  const bool is_later = threadIdx.x & LANES_APART;
  const T got = __shfl_xor_sync(~0u, is_later ? first : second, LANES_APART);
  first = is_later ? got : first, second = is_later ? second : got;
}
// After trades, four neighbouring lanes hold two of mma's rows in halves. This is the lane with such a half.
DEV int holder_of(int row, int half) { return 4 * (row % 8) + 2 * half + row / 8; }

// For either generation:
//   given_column()        the column whose terms a lane gives
//   column_of(i)          the column of sum i in the wave's first half. The second half's is HALF_COLUMNS further.
//   factor_from(eight)    from eight(0) and eight(1), the first and the last terms of the lane's row or column
//   factor_of(a, line)    from mma's A, for the lane's own row or given column
//   factor_of_sums(sums)  the rows whose terms are the sums, rounded
#if RDNA == 3
// Both halves of the wave give all terms, and get WMMA's even and odd rows. Columns are given in the order that
// leaves sums in runs of four, and keeps eight neighbouring lanes on different banks.
constexpr int HALF_COLUMNS = 4;
constexpr int column_of(int i) { return i / 4 * 8 + i % 4; }
DEV int given_column() { return column_of(own_row() / 2) + own_row() % 2 * HALF_COLUMNS; }

template <class Eight> DEV Factor factor_from(Eight eight) {
  const uint4 first = eight(0), last = eight(1);
  return {{first.x, first.y, first.z, first.w, last.x, last.y, last.z, last.w}};
}
DEV Factor factor_of(const u32* a, int line) {
  u32 words[4] = {a[0], a[1], a[2], a[3]};
  trade<1>(words[0], words[1]), trade<1>(words[2], words[3]);
  Factor factor;
  UNROLL for (int i = 0; i < 8; i++) factor.words[i] = __shfl_sync(~0u, words[i / 4 * 2 + i % 2], holder_of(line, i / 2 % 2));
  return factor;
}
DEV Factor factor_of_sums(const float* sums) {
  Factor factor;
  UNROLL for (int i = 0; i < 4; i++) {
    const u32 own = halves(sums[2 * i], sums[2 * i + 1]), other = __shfl_xor_sync(~0u, own, 16);
    u32* words = factor.words + column_of(2 * i) / 2;
    words[0] = wave_half() ? other : own, words[HALF_COLUMNS / 2] = wave_half() ? own : other;
  }
  return factor;
}
#else
// Each half of the wave gives eight terms, and gets eight of WMMA's rows. Which terms does not matter, as long as
// both factors agree.
constexpr int HALF_COLUMNS = 8;
constexpr int column_of(int i) { return i; }
DEV int given_column() { return own_row(); }

template <class Eight> DEV Factor factor_from(Eight eight) {
  const uint4 own = eight(wave_half());
  return {{own.x, own.y, own.z, own.w}};
}
DEV Factor factor_of(const u32* a, int line) {
  Factor factor{{a[0], a[1], a[2], a[3]}};
  u32* words = factor.words;
  trade<1>(words[0], words[1]), trade<1>(words[2], words[3]), trade<2>(words[0], words[2]), trade<2>(words[1], words[3]);
  UNROLL for (int i = 0; i < 4; i++) words[i] = __shfl_sync(~0u, words[i], holder_of(line, wave_half()));
  return factor;
}
DEV Factor factor_of_sums(const float* sums) {
  Factor factor;
  UNROLL for (int i = 0; i < 4; i++) factor.words[i] = halves(sums[2 * i], sums[2 * i + 1]);
  return factor;
}
#endif

// Moves a tile's sums to where two mma side by side would have left them.
DEV void to_fragments(float* sums) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  UNROLL for (int i = 0; i < 8; i++) sums[i] = __shfl_sync(~0u, sums[i], g + 8 * t);
  if (RDNA == 4) UNROLL for (int i = 0; i < 4; i++) trade<2>(sums[i], sums[i + 4]);
  UNROLL for (int i = 0; i < 4; i++) trade<1>(sums[i / 2 * 4 + i % 2], sums[i / 2 * 4 + i % 2 + 2]);
}

// ---- mma and its loads. They shuffle on every call, so the busiest loops use the tiles above instead. ----

template <int SUMS> DEV void add_fragments(float* sums, const u32* a, const u32* b) {
  float tile[8] = {};
  multiply_tile(tile, factor_of(a, own_row()), factor_of(b, given_column()));
  to_fragments(tile);
  UNROLL for (int i = 0; i < SUMS; i++) sums[i] += tile[i];
}
DEV void mma(float* sums, const u32* a, u32 b0, u32 b1) {
  const u32 b[4] = {b0, b0, b1, b1};
  add_fragments<4>(sums, a, b);
}
DEV void mma16(float* sums, const u32* a, u32 b0, u32 b1, u32 b2, u32 b3) {
  const u32 b[4] = {b0, b2, b1, b3};
  add_fragments<8>(sums, a, b);
}
DEV void load_matrices(u32* to, u32 row) {
  UNROLL for (int i = 0; i < 4; i++) to[i] = ((const u32*)shared_pointer(__shfl_sync(~0u, row, 8 * i + threadIdx.x % 32 / 4)))[threadIdx.x % 4];
}
DEV u32 transposed(u32 matrix) {
  const int g = threadIdx.x % 32 / 4, upper = 8 * (threadIdx.x % 4) + g / 2;
  const u32 low = __shfl_sync(~0u, matrix, upper), high = __shfl_sync(~0u, matrix, upper + 4);
  return __byte_perm(low, high, g % 2 ? 0x7632 : 0x5410);
}
DEV void load_matrices_transposed(u32* to, u32 row) {
  load_matrices(to, row);
  UNROLL for (int i = 0; i < 4; i++) to[i] = transposed(to[i]);
}

// ---- Barriers, which order only what is in shared memory, and a warp's copies ----

template <int OTHERS = PRODUCER_THREADS> DEV void meet() {
  static_assert(OTHERS == 0, "RDNA has one barrier for a block, which helpers cannot stay out of");
  __syncthreads();
}

struct Barrier {
  u32 parity;
  u32 counts;  // The arrivals that end a phase, above those so far.
};
DEV void init_barrier(u32 barrier, u32 arrivals) { *(Barrier*)shared_pointer(barrier) = {0, arrivals << 16}; }
DEV void arrive(u32 barrier) {
  Barrier& state = *(Barrier*)shared_pointer(barrier);
  finish_shared();
  const u32 counts = atomicAdd(&state.counts, 1) + 1;
  if (u16(counts) != counts >> 16) return;
  state.counts = counts - u16(counts);
  finish_shared();
  atomicAdd(&state.parity, state.parity ? -1 : 1);
}
DEV void await(u32 barrier, u32 parity) { pause_while(&((const Barrier*)shared_pointer(barrier))->parity, parity); }
DEV bool has_passed(u32 barrier, u32 parity) { return atomicAdd(&((Barrier*)shared_pointer(barrier))->parity, 0) != parity; }
DEV void arrive_after_own_copies(u32 barrier) { arrive(barrier); }

constexpr u32 COPY_ARRIVALS = 1;
// Nothing copies in the background, so the warp carries it all through its registers, 8 KiB at a time.
template <int PIECES, bool ONCE, class Source> DEV void copy_bulk(u32 to, u32 bytes, u32 barrier, Source source) {
  constexpr int BATCH = 16;
  const u32 own = threadIdx.x % 32 * 16;
  ROLLED for (int piece = 0; piece < PIECES; piece++)
    ROLLED for (u32 first = 0; first < bytes; first += 512 * BATCH) {
      uint4 units[BATCH];
      // Lanes past the end repeat the last unit.
      auto at = [&](int i) { return bytes % (512 * BATCH) ? min(first + 512 * i + own, bytes - 16) : first + 512 * i + own; };
      UNROLL for (int i = 0; i < BATCH; i++)
        if (512 * i < bytes) units[i] = *(const uint4*)(source(piece) + at(i));
      UNROLL for (int i = 0; i < BATCH; i++)
        if (512 * i < bytes) *(uint4*)shared_pointer(to + piece * bytes + at(i)) = units[i];
    }
  __syncwarp();
  if (!own) arrive(barrier);
}
