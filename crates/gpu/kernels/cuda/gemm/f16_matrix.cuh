// Writes the F16 matrices that a training step makes for itself.
#pragma once
#include "quant/layout.cuh"

// One lift serves all their rows: weights up to 1,000 fit, and are normal down to 1e-6.
constexpr float FRESH_LIFT = 64;

// A warp's chunk, given pair(row, column): the lifted halves at an even column and the next.
template <class Pair> DEV void store_chunk(u8* tiles, float* inverse_scales, int chunks, int strip, int chunk, Pair pair) {
  const int lane = threadIdx.x % 32, row = 16 * strip + lane / 4 * 2;
  UNROLL for (int step = 0; step < 4; step++) {
    const int column = 64 * chunk + 16 * step + lane % 4 * 2;
    ((uint4*)tiles)[(u64(strip) * chunks + chunk) * 128 + 32 * step + lane] = {pair(row, column), pair(row + 1, column), pair(row, column + 8), pair(row + 1, column + 8)};
  }
  if (!chunk && lane < 16) inverse_scales[16 * strip + lane] = 1 / FRESH_LIFT;
}
