// WMMA fragments for RDNA, and ptx.cuh's portable primitives (mma, ldmatrix, mbarriers, bulk copies) built on
// them. The emulator runs this file unchanged.
//
// A tile product is acc[row][column] += dot(row, column), for 16 rows and 16 columns with K = 16. Rows are
// WMMA's B operand and columns its A operand. A lane's eight accumulators then all belong to one row, and can
// be the K values of the next product.
#pragma once

// A lane's fragment of 16 rows, or of 16 columns.
struct WmmaFragment {
  u32 words[RDNA == 3 ? 8 : 4];
};
DEV void wmma_tile(float* acc, const WmmaFragment& rows, const WmmaFragment& columns) {
  wmma(acc, columns.words, rows.words);
}

// A scheduling fence after a phase of work on `count` accumulators. Without it the compiler hoists the loads
// of all phases to the start, and runs out of registers.
DEV void fence_accumulators(float* acc, int count) {
  UNROLL
  for (int i = 0; i < count; i += 8) fence_tile(acc + i);
}

DEV int wave_half() { return threadIdx.x / 16 % 2; }
// The row for which this lane supplies the K values and receives the accumulators.
DEV int lane_row() { return threadIdx.x % 16; }

// Transposes the 2 x 2 matrix that two lanes hold in `first` and `second`.
template <int LANES_APART, class T> DEV void transpose_lanes(T& first, T& second) {
  const bool is_later = threadIdx.x & LANES_APART;
  const T received = __shfl_xor_sync(~0u, is_later ? first : second, LANES_APART);
  first = is_later ? received : first, second = is_later ? second : received;
}
// After transpose_lanes, each group of four lanes holds two rows of an mma fragment, half a row per lane.
// Returns the lane that holds this half of this row.
DEV int source_lane(int row, int half) { return 4 * (row % 8) + 2 * half + row / 8; }

// Each generation defines:
//   lane_column()                the column for which this lane supplies the K values
//   column_of(i)                 the column of accumulator i in lanes 0-15; lanes 16-31 add HALF_COLUMNS
//   load_fragment(load8)         a fragment from load8(0) and load8(1): the first and last eight K values of
//                                the lane's row or column
//   fragment_from_mma(a, index)  a fragment from an mma A fragment; `index` is lane_row() or lane_column()
//   fragment_from_acc(acc)       a row fragment whose K values are the accumulators, rounded to f16
#if RDNA == 3
// Both halves of the wave supply all 16 K values, and receive WMMA's even and odd rows respectively. Columns
// are permuted so that accumulators come in groups of four adjacent columns, and so that eight adjacent lanes
// use different banks.
constexpr int HALF_COLUMNS = 4;
constexpr int column_of(int i) { return i / 4 * 8 + i % 4; }
DEV int lane_column() { return column_of(lane_row() / 2) + lane_row() % 2 * HALF_COLUMNS; }

template <class Load8> DEV WmmaFragment load_fragment(Load8 load8) {
  const uint4 first = load8(0), last = load8(1);
  return {{first.x, first.y, first.z, first.w, last.x, last.y, last.z, last.w}};
}
DEV WmmaFragment fragment_from_mma(const u32* a, int index) {
  u32 words[4] = {a[0], a[1], a[2], a[3]};
  transpose_lanes<1>(words[0], words[1]), transpose_lanes<1>(words[2], words[3]);
  WmmaFragment fragment;
  UNROLL
  for (int i = 0; i < 8; i++)
    fragment.words[i] = __shfl_sync(~0u, words[i / 4 * 2 + i % 2], source_lane(index, i / 2 % 2));
  return fragment;
}
DEV WmmaFragment fragment_from_acc(const float* acc) {
  WmmaFragment fragment;
  UNROLL
  for (int i = 0; i < 4; i++) {
    const u32 own = pack_half2(acc[2 * i], acc[2 * i + 1]), other = __shfl_xor_sync(~0u, own, 16);
    u32* words = fragment.words + column_of(2 * i) / 2;
    words[0] = wave_half() ? other : own, words[HALF_COLUMNS / 2] = wave_half() ? own : other;
  }
  return fragment;
}
#else
// Each half of the wave supplies eight K values and receives eight of WMMA's rows. The order of K does not
// matter, as long as both fragments use the same one.
constexpr int HALF_COLUMNS = 8;
constexpr int column_of(int i) { return i; }
DEV int lane_column() { return lane_row(); }

template <class Load8> DEV WmmaFragment load_fragment(Load8 load8) {
  const uint4 own = load8(wave_half());
  return {{own.x, own.y, own.z, own.w}};
}
DEV WmmaFragment fragment_from_mma(const u32* a, int index) {
  WmmaFragment fragment{{a[0], a[1], a[2], a[3]}};
  u32* words = fragment.words;
  transpose_lanes<1>(words[0], words[1]), transpose_lanes<1>(words[2], words[3]);
  transpose_lanes<2>(words[0], words[2]), transpose_lanes<2>(words[1], words[3]);
  UNROLL
  for (int i = 0; i < 4; i++) words[i] = __shfl_sync(~0u, words[i], source_lane(index, wave_half()));
  return fragment;
}
DEV WmmaFragment fragment_from_acc(const float* acc) {
  WmmaFragment fragment;
  UNROLL
  for (int i = 0; i < 4; i++) fragment.words[i] = pack_half2(acc[2 * i], acc[2 * i + 1]);
  return fragment;
}
#endif

// Shuffles an accumulator tile into the layout that two mma instructions side by side would have produced.
DEV void to_mma_layout(float* acc) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  UNROLL
  for (int i = 0; i < 8; i++) acc[i] = __shfl_sync(~0u, acc[i], g + 8 * t);
  if (RDNA == 4) {
    UNROLL
    for (int i = 0; i < 4; i++) transpose_lanes<2>(acc[i], acc[i + 4]);
  }
  UNROLL
  for (int i = 0; i < 4; i++) transpose_lanes<1>(acc[i / 2 * 4 + i % 2], acc[i / 2 * 4 + i % 2 + 2]);
}

// ---- mma and ldmatrix. These shuffle on every call, so the hot loops use the fragments above instead. ----

template <int ACC_SIZE> DEV void mma_via_wmma(float* acc, const u32* a, const u32* b) {
  float tile[8] = {};
  wmma_tile(tile, fragment_from_mma(a, lane_row()), fragment_from_mma(b, lane_column()));
  to_mma_layout(tile);
  UNROLL
  for (int i = 0; i < ACC_SIZE; i++) acc[i] += tile[i];
}
DEV void mma(float* acc, const u32* a, u32 b0, u32 b1) {
  const u32 b[4] = {b0, b0, b1, b1};
  mma_via_wmma<4>(acc, a, b);
}
DEV void mma_16x16(float* acc, const u32* a, u32 b0, u32 b1, u32 b2, u32 b3) {
  const u32 b[4] = {b0, b2, b1, b3};
  mma_via_wmma<8>(acc, a, b);
}
DEV void ldmatrix(u32* to, u32 row) {
  UNROLL
  for (int i = 0; i < 4; i++)
    to[i] =
        ((const u32*)shared_pointer(__shfl_sync(~0u, row, 8 * i + threadIdx.x % 32 / 4)))[threadIdx.x % 4];
}
DEV u32 movmatrix_trans(u32 matrix) {
  const int g = threadIdx.x % 32 / 4, upper = 8 * (threadIdx.x % 4) + g / 2;
  const u32 low = __shfl_sync(~0u, matrix, upper), high = __shfl_sync(~0u, matrix, upper + 4);
  return __byte_perm(low, high, g % 2 ? 0x7632 : 0x5410);
}
DEV void ldmatrix_trans(u32* to, u32 row) {
  ldmatrix(to, row);
  UNROLL
  for (int i = 0; i < 4; i++) to[i] = movmatrix_trans(to[i]);
}

// ---- Software mbarriers, which order only shared memory, and bulk copies ----

template <int PRODUCERS = PRODUCER_THREADS> DEV void sync_consumers() {
  static_assert(PRODUCERS == 0, "RDNA has one barrier for a block, so it cannot have producer warps");
  __syncthreads();
}

struct Mbarrier {
  u32 parity;
  u32 counts;  // High 16 bits: the arrivals that complete a phase. Low 16 bits: the arrivals so far.
};
DEV void mbarrier_init(u32 barrier, u32 arrivals) {
  *(Mbarrier*)shared_pointer(barrier) = {0, arrivals << 16};
}
DEV void mbarrier_arrive(u32 barrier) {
  Mbarrier& state = *(Mbarrier*)shared_pointer(barrier);
  wait_lds();
  const u32 counts = atomicAdd(&state.counts, 1) + 1;
  if (u16(counts) != counts >> 16) return;
  state.counts = counts - u16(counts);
  wait_lds();
  atomicAdd(&state.parity, state.parity ? -1 : 1);
}
DEV void mbarrier_wait(u32 barrier, u32 parity) {
  spin_while(&((const Mbarrier*)shared_pointer(barrier))->parity, parity);
}
DEV bool mbarrier_test(u32 barrier, u32 parity) {
  return atomicAdd(&((Mbarrier*)shared_pointer(barrier))->parity, 0) != parity;
}
DEV void cp_async_mbarrier_arrive(u32 barrier) { mbarrier_arrive(barrier); }

constexpr u32 COPY_ARRIVALS = 1;
// RDNA has no asynchronous copy, so the warp moves the data through its registers, 8 KiB at a time.
template <int PIECES, bool EVICT_FIRST, class Source>
DEV void copy_bulk(u32 to, u32 bytes, u32 barrier, Source source) {
  constexpr int BATCH = 16;
  const u32 lane_offset = threadIdx.x % 32 * 16;
  NO_UNROLL
  for (int piece = 0; piece < PIECES; piece++) {
    NO_UNROLL
    for (u32 first = 0; first < bytes; first += 512 * BATCH) {
      uint4 vectors[BATCH];
      // Lanes past the end repeat the last 16 bytes.
      auto at = [&](int i) {
        return bytes % (512 * BATCH) ? min(first + 512 * i + lane_offset, bytes - 16)
                                     : first + 512 * i + lane_offset;
      };
      UNROLL
      for (int i = 0; i < BATCH; i++)
        if (512 * i < bytes) vectors[i] = *(const uint4*)(source(piece) + at(i));
      UNROLL
      for (int i = 0; i < BATCH; i++)
        if (512 * i < bytes) *(uint4*)shared_pointer(to + piece * bytes + at(i)) = vectors[i];
    }
  }
  __syncwarp();
  if (!lane_offset) mbarrier_arrive(barrier);
}
