// Multiplies a few tokens by a matrix. It is bound by reading the weights.
//
// Grid:  (batches of TOKENS tokens, blocks of rows, heads). With ROUTED, a head multiplies by its token's
//        choice of expert.
// Block: a thread has one row, and every PARTS-th step of K_STEP columns. The 16 threads of a row tile read
//        256 consecutive bytes at a time.
// Constants: those of segment.glsl, and K_STEP.
#include "common/common.glsl"
#include "gemm/segment.glsl"

const uint PARTS = THREADS / BLOCK_ROWS, STEPS = COLUMNS / K_STEP, STEP_GROUPS = K_STEP / 16;

shared float partial_sums[TOKENS][PARTS][BLOCK_ROWS], scales[TOKENS];

#if INTEGER_DOTS && HAS_LEVELS
#include "gemm/integer_dots.glsl"
#else
void multiply_step(bool has_step, Group groups[STEP_GROUPS], uint first_group, ConstWord4s inputs,
                   inout vec2 sums[TOKENS]) {
  if (!has_step) return;
  UNROLL
  for (uint i = 0; i < STEP_GROUPS; i++) {
    const mat4 weights = decode(groups[i], GroupIndex(first_group, i, STEP_GROUPS), 1);
    UNROLL
    for (uint item = 0; item < 2 * TOKENS; item++) {
      const uint token = item / 2, side = item % 2;
      const uvec4 x = inputs.at[token * INPUT_PITCH + 2 * i + side];
      UNROLL
      for (uint pair = 0; pair < 4; pair++) {
        const vec4 own = weights[2 * side + pair / 2];
        sums[token] = fma(pair % 2 == 0 ? own.xy : own.zw, unpackHalf2x16(x[pair]), sums[token]);
      }
    }
  }
}
#endif

void main() {
  // A small matrix takes as long as its chain of loads, so all are issued early. The first batch does not
  // wait to learn whether it is live, unless its experts might be anything.
  const uint first_token = block.x * TOKENS, live_rows = Words(args.live_rows).at[0], head = block.z;
  const uint matrix = ROUTED != 0 ? uint(Floats(row_of(args.experts, first_token)).at[head]) : head;
  if (ROUTED != 0 || block.x > 0)
    if (first_token >= live_rows) return;
  prepare_format();
  const uint row = thread % BLOCK_ROWS, part = thread / BLOCK_ROWS, own_row = block.y * BLOCK_ROWS + row;
  const Tile first = first_tile(matrix, own_row);
  const u64 inputs = first_input(first_token, head);
  const uint entry = Words(args.segments.inverse_scales).at[weight_row(matrix, own_row)];
  const float scale = scale_of(args.input_, first_token + thread % TOKENS);

  vec2 sums[TOKENS];
  UNROLL
  for (uint token = 0; token < TOKENS; token++) sums[token] = vec2(0);
  // All threads take part in every round, as lavapipe makes a subgroup's barrier one of the block.
  NO_UNROLL
  for (uint round = 0; round < CEIL_DIV(STEPS, PARTS); round++) {
    const bool has_step = STEPS % PARTS == 0 || round * PARTS + part < STEPS;
    const uint step = has_step ? round * PARTS + part : STEPS - 1;
    const Tile tile = later_tile(first, step * STEP_GROUPS / TILE_GROUPS);
    const uint first_group = step * STEP_GROUPS % TILE_GROUPS;
    Group groups[STEP_GROUPS];
    UNROLL
    for (uint i = 0; i < STEP_GROUPS; i++) groups[i] = fetch(tile, GroupIndex(first_group, i, STEP_GROUPS));
    multiply_step(has_step, groups, first_group, ConstWord4s(inputs + 2 * K_STEP * step), sums);
  }

  UNROLL
  for (uint token = 0; token < TOKENS; token++)
    partial_sums[token][part][row] = (sums[token].x + sums[token].y) * row_factor(entry);
  if (thread < TOKENS) scales[thread] = scale;
  barrier();
  for (uint item = thread; item < TOKENS * BLOCK_ROWS / 4; item += THREADS) {
    const uint token = item / (BLOCK_ROWS / 4), at = item % (BLOCK_ROWS / 4) * 4;
    if (first_token + token >= live_rows) break;
    vec4 total = vec4(0);
    UNROLL
    for (uint i = 0; i < 4 * PARTS; i++) total[i % 4] += partial_sums[token][i / 4][at + i % 4];
    store_result(total * scales[token], first_token + token, head, matrix, block.y * BLOCK_ROWS + at);
  }
}
