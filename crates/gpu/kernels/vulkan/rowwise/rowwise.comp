// Runs a row program: a fused sequence of row-wise operations.
//
// Grid:  one block for each row.
// Constants: SCRATCH_FLOATS. The sizes are in the generated program.
#include "common/common.glsl"
#include "rowwise/row_ops.glsl"
#include "row_program.h"

void main() {
  info = RowInfos(args.rows).at[block.x];
  if (info.position >= 0) row_program();
}
