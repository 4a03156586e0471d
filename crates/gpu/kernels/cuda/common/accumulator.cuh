// The register layout of a warp's accumulator tile of 16 rows, as mma, wgmma or WMMA leaves it. A lane holds
// eight accumulators of every 16 columns. For even i, accumulators i and i + 1 are adjacent columns of a row.
//
//   ROWS            how many rows a lane holds; r counts them
//   row(r)          the tile row that is the lane's row r
//   first_column()  the lane's first column
//   r_of(i)         the r of accumulator i
//   column(i)       the column of accumulator i, counted from first_column()
//   index(r, n)     the accumulator that is the lane's nth of row r
//   reduce_row      reduces over the lanes that hold one row
#pragma once
#include "common/common.cuh"

struct AccLayout {
#if RDNA
  static constexpr int ROWS = 1;
  DEV static int row(int) { return lane_row(); }
  DEV static int first_column() { return HALF_COLUMNS * wave_half(); }
  static constexpr int r_of(int) { return 0; }
  static constexpr int column(int i) { return i / 8 * 16 + column_of(i % 8); }
  static constexpr int index(int, int n) { return n; }
  template <class Op> DEV static float reduce_row(float value) { return warp_reduce<Op, 16, 32>(value); }
#else
  static constexpr int ROWS = 2;
  DEV static int row(int r) { return 8 * r + threadIdx.x % 32 / 4; }
  DEV static u32 first_column() { return 2 * (threadIdx.x % 4); }
  static constexpr int r_of(int i) { return i / 2 % 2; }
  static constexpr int column(int i) { return i / 4 * 8 + i % 2; }
  static constexpr int index(int r, int n) { return n / 2 * 4 + 2 * r + n % 2; }
  template <class Op> DEV static float reduce_row(float value) { return warp_reduce<Op, 1, 4>(value); }
#endif
};
