// The up projection of LoRA adapters in inference. Its input is a down projection's f32 rows, times the
// token's scale for each rank if it has such.
//
// Grid:  (tiles of TOKENS tokens, blocks of rows). A thread has one row.
// Constants: those of segment.glsl, and RANK.
#include "common/common.glsl"
#include "gemm/segment.glsl"

shared vec4 staged[TOKENS][COLUMNS / 4];

void main() {
  const uint first_token = block.x * TOKENS, live_rows = Words(args.live_rows).at[0];
  if (first_token >= live_rows) return;
  for (uint item = thread; item < TOKENS * COLUMNS / 4; item += THREADS) {
    const uint token = min(first_token + item / (COLUMNS / 4), live_rows - 1),
               first = item % (COLUMNS / 4) * 4;
    vec4 values = vec4(0);
    UNROLL
    for (uint i = 0; i < 4; i++) {
      if (first + i >= RANK) continue;
      values[i] = Floats(row_of(args.inputs, token)).at[first + i];
      if (args.scales.first != 0) values[i] *= Floats(row_of(args.scales, token)).at[first + i];
    }
    staged[item / (COLUMNS / 4)][first / 4] = values;
  }
  barrier();

  const uint row = block.y * BLOCK_ROWS + thread;
  if (row >= ROWS) return;
  float sums[TOKENS];
  UNROLL
  for (uint token = 0; token < TOKENS; token++) sums[token] = 0;
  NO_UNROLL
  for (uint group = 0; group < CEIL_DIV(RANK, 16); group++) {
    const GroupIndex g = GroupIndex(group % TILE_GROUPS, 0, 1);
    const mat4 weights = decode(fetch(later_tile(first_tile(0, row), group / TILE_GROUPS), g), g, 1);
    UNROLL
    for (uint i = 0; i < 4 * TOKENS; i++)
      sums[i / 4] += dot(weights[i % 4], staged[i / 4][4 * group + i % 4]);
  }
  const float factor = row_factor(Words(args.segments.inverse_scales).at[row]);
  Floats result = Floats(args.segments.result.values + 4 * u64(first_token) * ROWS);
  UNROLL
  for (uint token = 0; token < TOKENS; token++)
    if (first_token + token < live_rows) result.at[token * ROWS + row] = factor * sums[token];
}
