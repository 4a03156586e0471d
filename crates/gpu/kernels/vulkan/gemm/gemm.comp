// Multiplies many tokens by a matrix. With ROUTED it is an MoE layer's grouped GEMM, whose rows are sorted
// slots.
//
// Grid:  (tiles of TOKENS tokens, blocks of rows, heads).
// Block: LOADERS threads dequantize each row into shared memory, K_STEP columns at a time. The next step
//        is on its way into registers while the teams multiply. Those have two threads for each row.
// Constants: those of segment.glsl and matrix.glsl, and K_STEP.
#include "common/common.glsl"
#include "gemm/segment.glsl"

// The padding avoids bank conflicts.
const uint STEP_VECTORS = K_STEP / 8, PITCH = STEP_VECTORS + 1, INPUT_AT = BLOCK_ROWS * PITCH;
const uint LOADERS = THREADS / BLOCK_ROWS, TEAMS = 2 * BLOCK_ROWS / TEAM, SUMS_PITCH = TILE_N / 4 + 1;
#define SHARED_VECTORS MAX((BLOCK_ROWS + TOKENS) * PITCH, TEAMS * TILE_M * SUMS_PITCH)
#include "common/matrix.glsl"

// A team has 32 rows, unless there are too few tokens to give every team some.
const uint TOKEN_TEAMS = MIN(TOKENS / TILE_M, TEAMS * 32 / BLOCK_ROWS), ROW_TEAMS = TEAMS / TOKEN_TEAMS;
const uint TEAM_TOKENS = TOKENS / TOKEN_TEAMS, TEAM_ROWS = BLOCK_ROWS / ROW_TEAMS;
const uint TOKEN_TILES = TEAM_TOKENS / TILE_M, ROW_TILES = TEAM_ROWS / TILE_N;
// What a thread loads for a step: groups of weights, and vectors of the input.
const uint GROUPS = K_STEP / 16 / LOADERS, INPUTS = CEIL_DIV(TOKENS * STEP_VECTORS, THREADS);

// Sums in f16 add far less error than any quantization, but more than weights in f16 have.
#if PACKED_HALVES && !IS_FLOAT
#include "gemm/packed_step.glsl"
#else
#include "gemm/matrix_step.glsl"
#endif

Group groups[GROUPS];
uvec4 inputs[INPUTS];

bool has_input(uint item) {
  return INPUTS * THREADS == TOKENS * STEP_VECTORS || item < TOKENS * STEP_VECTORS;
}
uint first_group(uint step) { return (LOADERS * step + thread / BLOCK_ROWS) * GROUPS; }
GroupIndex group_index(uint step, uint i) { return GroupIndex(first_group(step) % TILE_GROUPS, i, GROUPS); }

void fetch_step(uint step, Tile first, ConstWord4s rows) {
  const Tile tile = later_tile(first, first_group(step) / TILE_GROUPS);
  UNROLL
  for (uint i = 0; i < GROUPS; i++) groups[i] = fetch(tile, group_index(step, i));
  UNROLL
  for (uint i = 0, item = thread; i < INPUTS; i++, item += THREADS)
    if (has_input(item))
      inputs[i] = rows.at[item / STEP_VECTORS * INPUT_PITCH + step * STEP_VECTORS + item % STEP_VECTORS];
}

void store_step(uint step, float gain) {
  UNROLL
  for (uint i = 0; i < GROUPS; i++) {
    const uint at = thread % BLOCK_ROWS * PITCH + 2 * (thread / BLOCK_ROWS * GROUPS + i);
#if IS_FLOAT
    tiles[at] = groups[i].quants, tiles[at + 1] = groups[i].high;
#else
    const mat4 weights = decode(groups[i], group_index(step, i), gain * WEIGHT_GAIN);
    UNROLL
    for (uint side = 0; side < 2; side++) {
      const vec4 low = weights[2 * side], high = weights[2 * side + 1];
      tiles[at + side] =
          uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
    }
#endif
  }
  UNROLL
  for (uint i = 0, item = thread; i < INPUTS; i++, item += THREADS)
    if (has_input(item)) store_input(inputs[i], INPUT_AT + item / STEP_VECTORS * PITCH, item % STEP_VECTORS);
}

// What the sums of the four rows from `row` on must be multiplied by. Floats have a gain of 1.
vec4 row_factors(uint matrix, uint row) {
  const uvec4 entries = ConstWord4s(args.segments.inverse_scales).at[weight_row(matrix, row) / 4];
  vec4 factors;
  UNROLL
  for (uint i = 0; i < 4; i++) factors[i] = row_factor(entries[i]) * inverse_power(row_gain(entries[i]));
  return factors;
}

void main() {
  const uint first_token = block.x * TOKENS, live_rows = Words(args.live_rows).at[0], head = block.z;
  if (first_token >= live_rows) return;
  prepare_format();
  const uint matrix = ROUTED != 0 ? Words(args.tile_experts).at[block.x] : head;
  const uint own_row = block.y * BLOCK_ROWS + row_in(thread % BLOCK_ROWS);
  const Tile first = first_tile(matrix, own_row);
  const float gain = row_gain(Words(args.segments.inverse_scales).at[weight_row(matrix, own_row)]);
  ConstWord4s rows = ConstWord4s(first_input(first_token, head));
  const uint team_token = team / ROW_TEAMS * TEAM_TOKENS, team_row = team % ROW_TEAMS * TEAM_ROWS;
  const bool has_sums = LOADERS == 2 || team < TEAMS;
  // An expert's last tile ends in padding.
  const bool has_tokens = has_sums && (ROUTED == 0 || Ints(args.scatter).at[first_token + team_token] >= 0);

  // ---- Main loop ----

  Sums sums[TOKEN_TILES * ROW_TILES];
  UNROLL
  for (uint i = 0; i < TOKEN_TILES * ROW_TILES; i++) sums[i] = zero_sums();
  fetch_step(0, first, rows);
  NO_UNROLL
  for (uint step = 0; step < COLUMNS / K_STEP; step++) {
    store_step(step, gain);
    barrier();
    fetch_step(min(step + 1, COLUMNS / K_STEP - 1), first, rows);
    if (has_tokens) multiply_step(team_token, team_row, sums);
    barrier();
  }

  // ---- Epilogue. Only shared memory tells which sum is where. ----

  const uint sums_at = team * TILE_M * SUMS_PITCH, QUADS = TILE_N / 4;
  UNROLL
  for (uint i = 0; i < TOKEN_TILES * ROW_TILES; i++) {
    if (has_sums) store_sums(sums[i], sums_at, SUMS_PITCH);
    team_barrier();
    UNROLL
    for (uint j = 0, item = member; j < CEIL_DIV(TILE_M * QUADS, TEAM); j++, item += TEAM) {
      const uint token = first_token + team_token + i / ROW_TILES * TILE_M + item / QUADS;
      const uint row = block.y * BLOCK_ROWS + team_row + i % ROW_TILES * TILE_N + item % QUADS * 4;
      if (!has_sums || item >= TILE_M * QUADS || token >= live_rows) continue;
      const int pair = ROUTED != 0 ? Ints(args.scatter).at[token] : int(token);
      const vec4 total = uintBitsToFloat(tiles[sums_at + item / QUADS * SUMS_PITCH + item % QUADS]);
      // The next grouped GEMM reads the same slots.
      if (pair >= 0)
        store_result(total * scale_of(args.input_, token) * row_factors(matrix, row),
                     TO_OPERAND != 0 ? token : pair, head, matrix, row);
    }
    team_barrier();
  }
}
