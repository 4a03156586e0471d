// A step of the GEMM on the products of matrix.glsl.
#pragma once

const float WEIGHT_GAIN = 1;
const uint INPUTS = CEIL_DIV(TOKENS * STEP_VECTORS, THREADS);

uvec4 inputs[INPUTS];

// The block's row that is at this place in shared memory.
uint row_in(uint slot) { return slot; }

bool has_input(uint item) {
  return INPUTS * THREADS == TOKENS * STEP_VECTORS || item < TOKENS * STEP_VECTORS;
}

void fetch_inputs(ConstWord4s rows, uint step) {
  UNROLL
  for (uint i = 0, item = thread; i < INPUTS; i++, item += THREADS)
    if (has_input(item))
      inputs[i] = rows.at[item / STEP_VECTORS * INPUT_PITCH + step * STEP_VECTORS + item % STEP_VECTORS];
}

void store_inputs() {
  UNROLL
  for (uint i = 0, item = thread; i < INPUTS; i++, item += THREADS)
    if (has_input(item)) tiles[INPUT_AT + item / STEP_VECTORS * PITCH + item % STEP_VECTORS] = inputs[i];
}

void multiply_step(uint team_token, uint team_row, inout Sums sums[TOKEN_TILES * ROW_TILES]) {
  UNROLL
  for (uint k = 0; k < K_STEP; k += TILE_K) {
    Right weights[ROW_TILES];
    UNROLL
    for (uint n = 0; n < ROW_TILES; n++)
      weights[n] = load_transposed((team_row + n * TILE_N) * PITCH, PITCH, k);
    UNROLL
    for (uint m = 0; m < TOKEN_TILES; m++) {
      const Left x = load_left(INPUT_AT + (team_token + m * TILE_M) * PITCH, PITCH, k);
      UNROLL
      for (uint n = 0; n < ROW_TILES; n++)
        sums[m * ROW_TILES + n] = multiply_add(x, weights[n], sums[m * ROW_TILES + n]);
    }
  }
}
