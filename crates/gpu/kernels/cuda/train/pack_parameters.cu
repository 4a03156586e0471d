// Brings every parameter into each of the matrices that hold it, as it is or transposed. blockIdx.y picks the copy.
#include "gemm/f16_matrix.cuh"
#include "launch.h"

// As parameters.rs writes it. Places are offsets in bytes, and the rest counts values.
struct Copy {
  u64 tiles, inverse_scales, first, along_rows, along_columns, rows, columns;
};

KERNEL(pack_parameters, 1) {
  pdl_wait(args.timestamp);
  const Copy copy = ((const Copy*)args.copies)[blockIdx.y];
  const int rows = copy.rows, columns = copy.columns, chunks = ceil_div(columns, 64);
  auto value = [&](int row, int column) {
    return row < rows && column < columns ? args.values[copy.first + row * copy.along_rows + column * copy.along_columns] * FRESH_LIFT : 0;
  };
  for (int job = blockIdx.x * (THREADS / 32) + warp_index(); job < ceil_div(rows, 16) * chunks; job += gridDim.x * (THREADS / 32))
    store_chunk(args.weights + copy.tiles, (float*)(args.weights + copy.inverse_scales), chunks, job / chunks, job % chunks,
                [&](int row, int column) { return halves(value(row, column), value(row, column + 1)); });
}
