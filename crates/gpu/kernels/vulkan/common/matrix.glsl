// Matrix products of f16 tiles in shared memory, with f32 sums. A team of threads computes
// Sums[TILE_M x TILE_N] += Left[TILE_M x TILE_K] * Right[TILE_K x TILE_N]. With COOPERATIVE a team is a
// subgroup, and these are cooperative matrices. Otherwise it is 16 threads, each with two rows of four sums.
//
// The shader defines SHARED_VECTORS, the length of `tiles`. A matrix there starts at vector `at`, and its
// rows are `pitch` vectors apart. Constants: TEAM, TILE_M, TILE_N, TILE_K.
#pragma once

shared uvec4 tiles[SHARED_VECTORS];

#define team (thread / TEAM)
#define member (thread % TEAM)

// Orders a team's accesses to shared memory. The whole block must call it.
void team_barrier() {
  if (TEAM > SUBGROUP) barrier();
  else subgroupBarrier();
}

#if COOPERATIVE
#define Left coopmat<float16_t, gl_ScopeSubgroup, TILE_M, TILE_K, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, TILE_K, TILE_N, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, TILE_M, TILE_N, gl_MatrixUseAccumulator>

// A loop with `k` at the first column of each tile.
#define EACH_K(columns) \
  UNROLL                \
  for (uint k = 0; k < (columns); k += TILE_K)

// The columns from `k` on.
Left load_left(uint at, uint pitch, uint k) {
  Left left;
  coopMatLoad(left, tiles, at + k / 8, pitch, gl_CooperativeMatrixLayoutRowMajor);
  return left;
}
// The same of a matrix that is stored transposed, as weights and keys are.
Right load_transposed(uint at, uint pitch, uint k) {
  Right right;
  coopMatLoad(right, tiles, at + k / 8, pitch, gl_CooperativeMatrixLayoutColumnMajor);
  return right;
}
Right load_right(uint at, uint pitch) {
  Right right;
  coopMatLoad(right, tiles, at, pitch, gl_CooperativeMatrixLayoutRowMajor);
  return right;
}
Sums load_sums(uint at, uint pitch) {
  Sums sums;
  coopMatLoad(sums, tiles, at, pitch, gl_CooperativeMatrixLayoutRowMajor);
  return sums;
}
void store_sums(Sums sums, uint at, uint pitch) {
  coopMatStore(sums, tiles, at, pitch, gl_CooperativeMatrixLayoutRowMajor);
}
Sums zero_sums() { return Sums(0.0); }
Sums multiply_add(Left left, Right right, Sums sums) { return coopMatMulAdd(left, right, sums); }
Sums times_each(Sums a, Sums b) { return a * b; }

#else
// A member has the rows member_row and member_row + 4, and the four columns from 4 member_quad on. Each vec4
// of these types is part of a row. Either value is the same for pairs of nearby lanes, which then share a
// load.
#define member_row (thread >> 1 & 1u | thread >> 2 & 2u)
#define member_quad (thread & 1u | thread >> 1 & 2u)
#define Left mat2x4
#define Right mat4
#define Sums mat2x4

// Unrolled whole, this would take seconds to compile.
#define EACH_K(columns)                                          \
  NO_UNROLL                                                      \
  for (uint vector = 0; vector < (columns) / 8; vector++) UNROLL \
  for (uint side = 0, k = 8 * vector; side < 2; side++, k += 4)

vec4 load_halves(uint at, uint column) {
  return unpack_half4(column % 8 == 0 ? tiles[at + column / 8].xy : tiles[at + column / 8].zw);
}
Left load_left(uint at, uint pitch, uint k) {
  at += member_row * pitch;
  return Left(load_halves(at, k), load_halves(at + 4 * pitch, k));
}
Right load_transposed(uint at, uint pitch, uint k) {
  Right right;
  UNROLL
  for (uint i = 0; i < 4; i++) right[i] = load_halves(at + (member_quad * 4 + i) * pitch, k);
  return transpose(right);
}
Right load_right(uint at, uint pitch) {
  Right right;
  UNROLL
  for (uint i = 0; i < 4; i++) right[i] = load_halves(at + i * pitch, member_quad * 4);
  return right;
}
Sums load_sums(uint at, uint pitch) {
  at += member_row * pitch + member_quad;
  return Sums(uintBitsToFloat(tiles[at]), uintBitsToFloat(tiles[at + 4 * pitch]));
}
void store_sums(Sums sums, uint at, uint pitch) {
  at += member_row * pitch + member_quad;
  tiles[at] = floatBitsToUint(sums[0]), tiles[at + 4 * pitch] = floatBitsToUint(sums[1]);
}
Sums zero_sums() { return Sums(0.0); }
Sums multiply_add(Left left, Right right, Sums sums) {
  // `precise` keeps the order of the sums, whatever the tile's size.
  precise Sums total = sums;
  UNROLL
  for (uint i = 0; i < 8; i++) total[i % 2] = fma(vec4(left[i % 2][i / 2]), right[i / 2], total[i % 2]);
  return total;
}
Sums times_each(Sums a, Sums b) { return matrixCompMult(a, b); }
#endif
