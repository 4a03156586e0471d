// Converts the f32 trainable parameters to F16 matrices in the resident layout, at the start of a training
// step. Each Copy writes one parameter into one matrix, either as it is or transposed.
//
// Grid:  (blocks per copy, copies).
// Warps: each writes one K tile at a time.
// Constants: none.
#include "gemm/f16_matrix.cuh"
#include "launch.h"

// The host writes these. `tiles` and `inverse_scales` are byte offsets, and the other members count elements.
struct Copy {
  u64 tiles, inverse_scales, first, row_stride, column_stride, rows, columns;
};

KERNEL(pack_parameters, 1) {
  pdl_wait(args.timestamp);
  const Copy copy = ((const Copy*)args.copies)[blockIdx.y];
  const int rows = copy.rows, columns = copy.columns, k_tiles = ceil_div(columns, 64);
  auto value = [&](int row, int column) {
    return row < rows && column < columns
               ? args.values[copy.first + row * copy.row_stride + column * copy.column_stride] * F16_ROW_SCALE
               : 0;
  };
  for (int item = blockIdx.x * (THREADS / 32) + warp_index(); item < ceil_div(rows, 16) * k_tiles;
       item += gridDim.x * (THREADS / 32))
    store_k_tile(args.weights + copy.tiles, (float*)(args.weights + copy.inverse_scales), k_tiles,
                 item / k_tiles, item % k_tiles,
                 [&](int row, int column) { return pack_half2(value(row, column), value(row, column + 1)); });
}
