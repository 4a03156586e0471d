// Reads a matrix in the resident layout, for formats.glsl.
#pragma once
#include "quant/layout.glsl"

// One row of a packed tile.
struct Tile {
  u64 start;
  uint row;
};

// The first packed tile of a row, which counts those of all experts or heads.
Tile first_tile(u64 matrix, uint row, uint tiles) {
  return Tile(matrix + u64(row / 16) * (tiles * 16 * TILE_BYTES), row % 16);
}
Tile later_tile(Tile first, uint count) { return Tile(first.start + count * 16 * TILE_BYTES, first.row); }

uvec4 vector_at(Tile tile, uint index) { return ConstWord4s(tile.start).at[16 * index + tile.row]; }
uint half_at(Tile tile, uint offset) {
  const uint at = offset < VECTOR_BYTES ? (offset / 16 * 16 + tile.row) * 16 + offset % 16
                                        : 15 * VECTOR_BYTES + tile.row * REST_BYTES + offset;
  return uint(ConstHalves(tile.start).at[at / 2]);
}

#include "quant/formats.glsl"
