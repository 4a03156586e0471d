// Brings every parameter into each of the matrices that hold it, as it is or transposed. blockIdx.y picks the copy.
#include "gemm/fresh_matrix.cuh"
#include "launch.h"

// As parameters.rs writes it. Places are offsets in bytes, and the rest counts values.
struct Copy {
  u64 tiles, unlift, first, along_rows, along_columns, rows, columns;
};

KERNEL(pack_parameters, 1) {
  await_previous(args.stamp);
  const Copy copy = ((const Copy*)args.copies)[blockIdx.y];
  const int rows = copy.rows, columns = copy.columns, chunks = ceil_div(columns, 64);
  auto value = [&](int row, int column) {
    return row < rows && column < columns ? args.values[copy.first + row * copy.along_rows + column * copy.along_columns] * FRESH_LIFT : 0;
  };
  for (int job = blockIdx.x * (THREADS / 32) + warp_index(); job < ceil_div(rows, 16) * chunks; job += gridDim.x * (THREADS / 32))
    store_chunk(args.weights + copy.tiles, (float*)(args.weights + copy.unlift), chunks, job / chunks, job % chunks,
                [&](int row, int column) { return halves(value(row, column), value(row, column + 1)); });
}
