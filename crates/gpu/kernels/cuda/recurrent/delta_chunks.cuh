// What the two kernels of the chunked gated delta rule share.
//
// Within a chunk, let c be the running sum of the log decays, and D[i][j] = exp(c[i] - c[j]) for i >= j, else 0.
// Then, from the state S that the chunk starts with:
//   T = (I + strictly_lower(diag(beta) (K K' o D)))^-1 diag(beta)
//   U = T (V - diag(exp c) K S)
//   out = diag(exp c) Q S + (Q K' o D) U
//   next S = exp(c[last]) S + K' diag(exp(c[last] - c)) U
// delta_prepare.cu builds all that does not depend on S, for all chunks at once. delta_scan.cu then walks them.
#pragma once

constexpr int CHUNK = 64, CHUNK_TILES = CHUNK / 16, KEY_TILES = KEY_DIM / 16;

// 16 x 16 halves, as load_matrices reads them from `address + 16 * lane`.
struct Tile {
  uint4 rows[2][2][8];  // [row / 8][column / 8][row % 8]
};
DEV void load_tile(u32* to, const Tile& tile) { load_matrices(to, shared_address(&tile) + threadIdx.x % 32 * 16); }

// sums[16 x 16] += a * tile', for a tile from load_tile.
DEV void times_rows(float* sums, const u32* a, const u32* tile) { mma16(sums, a, tile[0], tile[1], tile[2], tile[3]); }

// For each chunk and key head.
struct Directions {
  Tile queries[CHUNK_TILES][KEY_TILES], keys[CHUNK_TILES][KEY_TILES];
  // What rounding took from the keys. Where they nearly repeat, it is all that the state has to tell them apart.
  Tile key_rests[CHUNK_TILES][KEY_TILES];
};

// For each chunk and value head. Triangles keep only their tiles (i, j) with i >= j.
constexpr int triangle(int i, int j) { return i * (i + 1) / 2 + j; }
struct Couplings {
  Tile solution[triangle(CHUNK_TILES, 0)];  // T, each tile transposed
  Tile readings[triangle(CHUNK_TILES, 0)];  // Q K' o D
  float since_start[CHUNK], until_end[CHUNK];  // exp(c) and exp(c[last] - c)
};

// Spans do not share chunks, and this leaves each of them room for all of its own.
DEV int first_chunk(const SpanInfo& span, int index) { return span.first_row / CHUNK + index; }
