// Where the sums of 16 rows lie in a warp, as the matrix instructions leave them. Of every 16 columns a lane has
// eight sums, and an even sum's neighbour is of the next column.
#pragma once
#include "common/common.cuh"

struct TileSums {
#if RDNA
  static constexpr int ROWS = 1;
  DEV static int row(int) { return own_row(); }
  DEV static int first_column() { return HALF_COLUMNS * wave_half(); }
  static constexpr int r_of(int) { return 0; }
  static constexpr int column(int i) { return i / 8 * 16 + column_of(i % 8); }
  static constexpr int index(int, int n) { return n; }
  template <class Fold> DEV static float across_row(float value) { return across_lanes<Fold, 16, 32>(value); }
#else
  // A lane has so many rows, which r counts.
  static constexpr int ROWS = 2;
  DEV static int row(int r) { return 8 * r + threadIdx.x % 32 / 4; }
  DEV static u32 first_column() { return 2 * (threadIdx.x % 4); }
  // Of sum i. Its column counts from the lane's first.
  static constexpr int r_of(int i) { return i / 2 % 2; }
  static constexpr int column(int i) { return i / 4 * 8 + i % 2; }
  // Which sum is the lane's nth of a row.
  static constexpr int index(int r, int n) { return n / 2 * 4 + 2 * r + n % 2; }
  template <class Fold> DEV static float across_row(float value) { return across_lanes<Fold, 1, 4>(value); }
#endif
};
