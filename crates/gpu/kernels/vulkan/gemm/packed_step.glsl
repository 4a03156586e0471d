// A step of the GEMM in packed f16. One instruction multiplies a weight by both of a member's tokens
// (matrix.glsl). The step's sums are f16, and are then added to those in f32. Eight products are summed apart
// first, which leaves a quarter of the squared error that one long sum has.
//
// No sum can overflow: weights are below 2^6, each token's inputs are scaled to below 2^3, and a step has at
// most 2^6 columns. In shared memory a word of the inputs has a column of both tokens, and their scales
// follow.
#pragma once

const float WEIGHT_GAIN = 1. / 512;
const uint ITEMS = TOKENS / 2 * STEP_VECTORS, INPUTS = CEIL_DIV(ITEMS, THREADS);
const uint SCALES_AT = 2 * STEP_VECTORS, PAIR_PITCH = SCALES_AT + 1;

uvec4 inputs[INPUTS][2];

// The block's row that is at this place in shared memory. Members then read neighbouring places, which are in
// different banks.
uint row_in(uint slot) { return slot / 16 * 16 + slot % 4 * 4 + slot / 4 % 4; }

bool has_input(uint item) { return INPUTS * THREADS == ITEMS || item < ITEMS; }

void fetch_inputs(ConstWord4s rows, uint step) {
  UNROLL
  for (uint i = 0, item = thread; i < INPUTS; i++, item += THREADS) {
    const uint pair = item / STEP_VECTORS;
    const uint at = (pair / 4 * 8 + pair % 4) * INPUT_PITCH + step * STEP_VECTORS + item % STEP_VECTORS;
    if (has_input(item)) inputs[i][0] = rows.at[at], inputs[i][1] = rows.at[at + 4 * INPUT_PITCH];
  }
}

void store_inputs() {
  UNROLL
  for (uint i = 0, item = thread; i < INPUTS; i++, item += THREADS) {
    if (!has_input(item)) continue;
    mat2x4 values[2];
    vec2 scales;
    UNROLL
    for (uint side = 0; side < 2; side++) {
      values[side] = mat2x4(unpack_half4(inputs[i][side].xy), unpack_half4(inputs[i][side].zw));
      const float amax = lanes_max(max(amax_of(values[side][0]), amax_of(values[side][1])), STEP_VECTORS);
      scales[side] = 256 * operand_scale(amax);
      values[side] *= inverse_power(scales[side]);
    }
    const uint at = INPUT_AT + item / STEP_VECTORS * PAIR_PITCH;
    UNROLL
    for (uint quad = 0; quad < 2; quad++) {
      uvec4 words;
      UNROLL
      for (uint k = 0; k < 4; k++) words[k] = packHalf2x16(vec2(values[0][quad][k], values[1][quad][k]));
      tiles[at + quad * STEP_VECTORS + item % STEP_VECTORS] = words;
    }
    if (item % STEP_VECTORS == 0) tiles[at + SCALES_AT] = floatBitsToUint(scales / WEIGHT_GAIN).xyxy;
  }
}

// `precise` keeps the order of the sums, whatever the tile's size.
f16vec2 add_products(f16vec2 sum, uvec4 low, uvec4 high, uvec4 weights) {
  precise f16vec2 part = unpackFloat2x16(low.x) * unpackFloat2x16(weights.x).x;
  UNROLL
  for (uint k = 1; k < 8; k++)
    part = fma(unpackFloat2x16((k < 4 ? low : high)[k % 4]), f16vec2(unpackFloat2x16(weights[k / 2])[k % 2]),
               part);
  precise const f16vec2 total = sum + part;
  return total;
}
vec4 add_scaled(vec4 sum, vec4 x, float scale) {
  precise const vec4 total = fma(x, vec4(scale), sum);
  return total;
}

void multiply_step(uint team_token, uint team_row, inout Sums sums[TOKEN_TILES * ROW_TILES]) {
  const uint OWN_ROWS = 4 * ROW_TILES, first_pair = INPUT_AT + (team_token / 2 + member_row) * PAIR_PITCH;
  f16vec2 partials[TOKEN_TILES * OWN_ROWS];
  UNROLL
  for (uint i = 0; i < partials.length(); i++) partials[i] = f16vec2(0);

  UNROLL
  for (uint vector = 0; vector < STEP_VECTORS; vector++) {
    uvec4 weights[OWN_ROWS];
    UNROLL
    for (uint n = 0; n < OWN_ROWS; n++) weights[n] = tiles[(team_row + 4 * n + member_quad) * PITCH + vector];
    UNROLL
    for (uint m = 0; m < TOKEN_TILES; m++) {
      const uint at = first_pair + 4 * m * PAIR_PITCH + vector;
      const uvec4 low = tiles[at], high = tiles[at + STEP_VECTORS];
      UNROLL
      for (uint n = 0; n < OWN_ROWS; n++)
        partials[m * OWN_ROWS + n] = add_products(partials[m * OWN_ROWS + n], low, high, weights[n]);
    }
  }

  UNROLL
  for (uint i = 0; i < TOKEN_TILES * ROW_TILES; i++) {
    const vec2 scales = uintBitsToFloat(tiles[first_pair + i / ROW_TILES * 4 * PAIR_PITCH + SCALES_AT].xy);
    UNROLL
    for (uint side = 0; side < 2; side++) {
      const vec4 own = vec4(partials[4 * i][side], partials[4 * i + 1][side], partials[4 * i + 2][side],
                            partials[4 * i + 3][side]);
      sums[i][side] = add_scaled(sums[i][side], own, scales[side]);
    }
  }
}
