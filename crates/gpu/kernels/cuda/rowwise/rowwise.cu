// Runs a row program, a fused sequence of the operations in row_ops.cuh, as a kernel of its own.
//
// Grid:  one block for each row.
// Constants: none; the sizes are in the generated program.
#include "common/common.cuh"
#include "launch.h"
#include "row_program.h"

KERNEL(rowwise, 1) {
  pdl_launch_dependents();
  if (args.rows[blockIdx.x].position >= 0) row_program(args, blockIdx.x, true, (float*)shared_memory);
}
