// A row program on its own, one block for each row.
#include "common/common.cuh"
#include "launch.h"
#include "row_program.h"

KERNEL(rowwise, 1) {
  launch_next();
  if (args.rows[blockIdx.x].position >= 0) row_program(args, blockIdx.x, true, (float*)shared_memory);
}
