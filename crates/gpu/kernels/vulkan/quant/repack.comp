// Converts rows of the model file to the resident layout (layout.glsl). Even rows come from `even` and odd
// ones from `odd`, so that a gate and an up projection can be interleaved.
//
// Grid:  one block for each row tile.
// Constants: those of layout.glsl.
#include "common/common.glsl"
#include "quant/layout.glsl"

// One row of a packed tile, as the file has it: where its blocks start, and the bytes from there to the row's
// end. Past that are zeros.
struct Tile {
  u64 start;
  int bytes;
};

Tile file_tile(uint row, uint index) {
  const uint pair = 8 * block.x + row / 2, skipped = index * (TILE_LEN / BLOCK_LEN * BLOCK_BYTES);
  const bool exists = pair < (row % 2 == 0 ? args.even_rows : args.odd_rows);
  return Tile((row % 2 == 0 ? args.even : args.odd) + u64(pair) * uint(args.pair_bytes) + skipped,
              exists ? args.row_bytes - int(skipped) : 0);
}

uint file_byte(Tile tile, uint at) {
  if (int(at) >= tile.bytes) return 0;
  const u64 address = tile.start + at;
  return Words(address & ~3ul).at[0] >> uint(address) % 4 * 8 & 255u;
}

#if IS_FLOAT
float file_value(Tile tile, uint column) {
  uint bits = 0;
  UNROLL
  for (uint i = 0; i < BLOCK_BYTES; i++) bits |= file_byte(tile, column * BLOCK_BYTES + i) << 8 * i;
#ifdef FORMAT_F16
  return unpack_half(bits);
#else
  return uintBitsToFloat(bits << 32 - 8 * BLOCK_BYTES);
#endif
}
#else
// The byte that belongs at this offset of the row's resident part.
uint moved_byte(Tile tile, uint offset) {
  const uint BODY = BLOCK_BYTES - HEADER_BYTES, BODIES = TILE_LEN / BLOCK_LEN * BODY;
  const uint HEADER = MAX(HEADER_BYTES, 1);
  return file_byte(tile, offset < BODIES
                             ? offset / BODY * BLOCK_BYTES + HEADER_BYTES + offset % BODY
                             : (offset - BODIES) / HEADER * BLOCK_BYTES + (offset - BODIES) % HEADER);
}
// Unrolled, these would take longer to compile than to run.
uint moved_bytes(Tile tile, uint offset, uint count) {
  uint word = 0;
  NO_UNROLL
  for (uint i = 0; i < count; i++) word |= moved_byte(tile, offset + i) << 8 * i;
  return word;
}
uint half_at(Tile tile, uint offset) { return moved_bytes(tile, offset, 2); }
uvec4 vector_at(Tile tile, uint index) {
  uvec4 words;
  NO_UNROLL
  for (uint i = 0; i < 4; i++) words[i] = moved_bytes(tile, 16 * index + 4 * i, 4);
  return words;
}
#include "quant/formats.glsl"
#endif

// Magnitudes have the order of their bits.
shared uint row_maxes[16];

void main() {
  const uint tiles = args.k_tiles * 64 / TILE_LEN, row = thread % 16;
  if (thread < 16) row_maxes[thread] = 0;
  barrier();
#if !IS_FLOAT
  prepare_format();
#endif

  // ---- Each row's largest magnitude ----
  float amax = 0;
  NO_UNROLL
  for (uint group = thread / 16; group < tiles * TILE_GROUPS; group += THREADS / 16) {
    const Tile tile = file_tile(row, group / TILE_GROUPS);
#if IS_FLOAT
    for (uint i = 0; i < 16; i++) amax = max(amax, abs(file_value(tile, group % TILE_GROUPS * 16 + i)));
#else
    const GroupIndex g = GroupIndex(group % TILE_GROUPS, 0, 1);
    const mat4 weights = decode(fetch(tile, g), g, 1);
    UNROLL
    for (uint i = 0; i < 16; i++) amax = max(amax, abs(weights[i / 4][i % 4]));
#endif
  }
  atomicMax(row_maxes[row], floatBitsToUint(amax));
  barrier();
  const float gain = 16 * inverse_power(operand_scale(uintBitsToFloat(row_maxes[row])));
  if (thread < 16) {
    const float scale = row % 2 == 0 ? args.even_scale : args.odd_scale;
    const vec2 entry = IS_FLOAT != 0 ? vec2(scale * inverse_power(gain), 1) : vec2(scale, gain);
    Words(args.inverse_scales).at[16 * block.x + row] =
        floatBitsToUint(entry.x) + 128 & ~255u | floatBitsToUint(entry.y) >> 23;
  }

  // ---- The vectors, and then what is left of each row ----
  const u64 to = args.tiles + u64(block.x) * (tiles * 16 * TILE_BYTES);
  const uint VECTORS = VECTOR_BYTES / 16;
  NO_UNROLL
  for (uint item = thread / 16; item < tiles * VECTORS; item += THREADS / 16) {
    const Tile tile = file_tile(row, item / VECTORS);
    uvec4 words;
#if IS_FLOAT
    UNROLL
    for (uint i = 0; i < 4; i++) {
      const uint column = item % VECTORS * 8 + 2 * i;
      words[i] = packHalf2x16(gain * vec2(file_value(tile, column), file_value(tile, column + 1)));
    }
#else
    words = vector_at(tile, item % VECTORS);
#endif
    Word4s(to).at[item / VECTORS * TILE_BYTES + item % VECTORS * 16 + row] = words;
  }
#if !IS_FLOAT
  NO_UNROLL
  for (uint index = thread / 16; index < tiles; index += THREADS / 16) {
    Halves rest = Halves(to + (16 * (index * TILE_BYTES + VECTOR_BYTES) + row * REST_BYTES));
    for (uint i = 0; i < REST_BYTES / 2; i++)
      rest.at[i] = uint16_t(half_at(file_tile(row, index), VECTOR_BYTES + 2 * i));
  }
#endif
}
