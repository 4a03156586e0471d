// Writes F16 matrices in the resident layout. A training step uses it for parameters and for transposed
// weights.
#pragma once
#include "quant/layout.cuh"

// All rows have this one row scale: weights up to 1,000 fit, and stay normal numbers down to 1e-6.
constexpr float F16_ROW_SCALE = 64;

// A warp stores one K tile. pair(row, column) returns the scaled f16 values at an even column and the next.
template <class Pair>
DEV void store_k_tile(u8* tiles, float* inverse_scales, int k_tiles, int row_tile, int k_tile, Pair pair) {
  const int lane = threadIdx.x % 32, row = 16 * row_tile + lane / 4 * 2;
  UNROLL
  for (int step = 0; step < 4; step++) {
    const int column = 64 * k_tile + 16 * step + lane % 4 * 2;
    ((uint4*)tiles)[(u64(row_tile) * k_tiles + k_tile) * 128 + 32 * step + lane] = {
        pair(row, column), pair(row + 1, column), pair(row, column + 8), pair(row + 1, column + 8)};
  }
  if (!k_tile && lane < 16) inverse_scales[16 * row_tile + lane] = 1 / F16_ROW_SCALE;
}
