// A step of the GEMM on the products of matrix.glsl.
#pragma once

const float WEIGHT_GAIN = 1;

// The block's row that is at this place in shared memory.
uint row_in(uint slot) { return slot; }

void store_input(uvec4 words, uint at, uint vector) { tiles[at + vector] = words; }

void multiply_step(uint team_token, uint team_row, inout Sums sums[TOKEN_TILES * ROW_TILES]) {
  EACH_K(K_STEP) {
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
