// A step of the GEMM in packed f16. The even and the odd columns each have a sum in f16, and after the step
// both are added to the one in f32.
//
// No sum can overflow: weights are below 2^6, each token's inputs are scaled to below 2^3, and a step has at
// most 2^6 columns. In shared memory that scale follows the token's inputs.
#pragma once

const float WEIGHT_GAIN = 1. / 512;

// The block's row that is at this place in shared memory. Members then read neighbouring places, which are in
// different banks.
uint row_in(uint slot) { return slot / 16 * 16 + slot % 4 * 4 + slot / 4 % 4; }

// Neighbouring threads have the token's other vectors.
void store_input(uvec4 words, uint at, uint vector) {
  // The lower bound keeps the scale's reciprocal within f16.
  f16vec2 most = f16vec2(1. / 4096);
  UNROLL
  for (uint k = 0; k < 4; k++) most = max(most, abs(unpackFloat2x16(words[k])));
  const float scale = floor_power(lanes_max(float(max(most.x, most.y)), STEP_VECTORS)) / 4;
  UNROLL
  for (uint k = 0; k < 4; k++)
    words[k] = packFloat2x16(unpackFloat2x16(words[k]) * float16_t(inverse_power(scale)));
  tiles[at + vector] = words;
  if (vector == 0) tiles[at + STEP_VECTORS].x = floatBitsToUint(scale / WEIGHT_GAIN);
}

// `precise` keeps the order of the sums, whatever the tile's size.
f16vec2 add_product(f16vec2 sum, uint x, uint weights) {
  precise const f16vec2 total = fma(unpackFloat2x16(x), unpackFloat2x16(weights), sum);
  return total;
}
float add_scaled(float sum, f16vec2 part, float scale) {
  precise const float total = fma(float(part.x + part.y), scale, sum);
  return total;
}

void multiply_step(uint team_token, uint team_row, inout Sums sums[TOKEN_TILES * ROW_TILES]) {
  // A member has every fourth token, and every fourth place of the weights.
  const uint OWN_TOKENS = 2 * TOKEN_TILES, OWN_ROWS = 4 * ROW_TILES;
  const uint own_inputs = INPUT_AT + (team_token + member_row) * PITCH;
  const uint own_weights = (team_row + member_quad) * PITCH;
  f16vec2 parts[OWN_TOKENS * OWN_ROWS];
  UNROLL
  for (uint i = 0; i < parts.length(); i++) parts[i] = f16vec2(0);

  UNROLL
  for (uint vector = 0; vector < STEP_VECTORS; vector++) {
    uvec4 weights[OWN_ROWS];
    UNROLL
    for (uint n = 0; n < OWN_ROWS; n++) weights[n] = tiles[own_weights + 4 * n * PITCH + vector];
    UNROLL
    for (uint m = 0; m < OWN_TOKENS; m++) {
      const uvec4 x = tiles[own_inputs + 4 * m * PITCH + vector];
      UNROLL
      for (uint i = 0; i < 4 * OWN_ROWS; i++) {
        const uint n = i % OWN_ROWS, k = i / OWN_ROWS;
        parts[m * OWN_ROWS + n] = add_product(parts[m * OWN_ROWS + n], x[k], weights[n][k]);
      }
    }
  }

  UNROLL
  for (uint m = 0; m < OWN_TOKENS; m++) {
    const float scale = uintBitsToFloat(tiles[own_inputs + 4 * m * PITCH + STEP_VECTORS].x);
    UNROLL
    for (uint n = 0; n < OWN_ROWS; n++) {
      const uint tile = m / 2 * ROW_TILES + n / 4;
      sums[tile][m % 2][n % 4] = add_scaled(sums[tile][m % 2][n % 4], parts[m * OWN_ROWS + n], scale);
    }
  }
}
