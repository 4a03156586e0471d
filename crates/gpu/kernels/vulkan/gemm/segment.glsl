// Shared by the products with weights: where a segment's rows are, and its epilogue. Each segment of a launch
// is a shader of its own. cuda/gemm/epilogue.cuh describes the epilogues.
//
// Constants: those of layout.glsl; EPILOGUE_<name>; ROWS and COLUMNS (padded) of one matrix; BLOCK_ROWS and
//   TOKENS of a block; HEADS of the result and INPUT_HEADS; ROUTED.
#pragma once
#include "quant/resident.glsl"

const uint PADDED_ROWS = CEIL_DIV(ROWS, 16) * 16;

// The index of a row among those of all matrices. Rows past the end repeat the last.
uint weight_row(uint matrix, uint row) { return matrix * PADDED_ROWS + min(row, PADDED_ROWS - 1); }
Tile first_tile(uint matrix, uint row) {
  return first_tile(args.segments.tiles, weight_row(matrix, row), COLUMNS / TILE_LEN);
}

// The vectors from one token's input to the next.
const uint INPUT_PITCH = INPUT_HEADS * COLUMNS / 8;
#define first_input(token, head) \
  (row_of(args.input_, token, INPUT_HEADS * COLUMNS) + (INPUT_HEADS == 1 ? 0 : 2 * (head) * COLUMNS))

#if defined(EPILOGUE_Plain) || defined(EPILOGUE_Capped)
#define TO_OPERAND 0
#else
#define TO_OPERAND 1
#endif

// Each gives two values, in x and y, from two pairs of a gate and an up projection.
vec4 gated(vec4 gate, vec4 up, uint pair) {
#if defined(EPILOGUE_ClampedGated)
  UNROLL
  for (uint i = 0; i < 2; i++) {
    if (args.segments.gate_biases != 0) gate[i] += Floats(args.segments.gate_biases).at[pair + i];
    if (args.segments.up_biases != 0) up[i] += Floats(args.segments.up_biases).at[pair + i];
  }
  up =
      at_most(at_least(up, args.segments.up_floor.x), args.segments.up_ceiling.x) + args.segments.up_offset.x;
  gate = at_most(gate, args.segments.gate_ceiling.x) * args.segments.inner_scale.x;
  return silu(gate) * args.segments.outer_scale.x * up;
#elif defined(EPILOGUE_CappedGated)
  return capped(gate, args.segments.gate_ceiling.x) * sigmoid(gate) * capped(up, args.segments.up_ceiling.x);
#elif defined(EPILOGUE_GeluGated)
  return gelu(gate) * up;
#else
  return silu(gate) * up;
#endif
}

// Stores one token's results for the four rows from `row` on.
void store_result(vec4 sums, uint token, uint head, uint matrix, uint row) {
  const uint index = weight_row(matrix, row) & ~3u;
  const Output result = args.segments.result;

#if !TO_OPERAND
#ifdef EPILOGUE_Capped
  sums = capped(sums, args.segments.cap.x);
#endif
  const u64 to = result.values + 4 * (u64(token) * (HEADS * ROWS) + head * ROWS + row);
  if (ROWS % 4 == 0) {
    if (row < ROWS) Float4s(to).at[0] = sums;
  } else {
    UNROLL
    for (uint i = 0; i < 4; i++)
      if (row + i < ROWS) Floats(to).at[i] = sums[i];
  }
#elif defined(EPILOGUE_Gelu) || defined(EPILOGUE_GeluErf)
  // The operand has whole K tiles, which end in zeros.
  const uint WIDTH = CEIL_DIV(ROWS, 64) * 64;
  sums += Float4s(args.segments.gate_biases).at[index / 4];
#ifdef EPILOGUE_Gelu
  sums = gelu(sums);
#else
  sums = gelu_erf(sums);
#endif
  if (row < WIDTH)
    Word2s(row_of(result.operand, token, HEADS * WIDTH)).at[(head * WIDTH + row) / 4] =
        row < ROWS ? pack_half4(sums / OPERAND_SCALE) : uvec2(0);
#elif defined(EPILOGUE_SquaredRelu)
  sums = at_least(sums, 0);
  if (row < ROWS)
    Word2s(row_of(result.operand, token, HEADS * ROWS)).at[(head * ROWS + row) / 4] =
        pack_half4(sums * (sums / OPERAND_SCALE));
#else
  if (row < ROWS)
    Words(row_of(result.operand, token, HEADS * ROWS / 2)).at[(head * ROWS + row) / 4] =
        pack_half2(gated(sums.xzxz, sums.ywyw, index / 2).xy / OPERAND_SCALE);
#endif
}
