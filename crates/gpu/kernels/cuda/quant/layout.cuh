// The one resident layout of weights, for every batch size.
//
// A matrix is cut into strips of 16 rows, and a strip into chunks of 64 columns, which lie end to
// end in as many bytes as the file has. Lane 4g + t of a warp finds in a chunk exactly its share of
// four tensor-core A operands ("steps"): of rows 2g and 2g + 1, called r = 0 and 1, the columns
// 2t + {0, 8, 1, 9} of each step. Formats with scales that span 256 columns keep four chunks together.
//
// A masked quant q, read as f16, is the subnormal q * 2^-24, so an AND and an fma unpack two weights.
// To keep the results normal, a row's scales are stored times its "lift", the largest power of two
// that overflows nothing, and kernels multiply their sums by the row's entry of `unlift`.
//
// A format has:
//   TILE_CHUNKS, CHUNK_BYTES   how many chunks are packed together, and the size of one
//   UNIT                       what an unpacked weight is worth before the lift is undone
//   largest(rows, r, column)   the magnitude that the lift must keep finite, near these 32 columns
//   pack(tile, rows, column)   writes this lane's share of a tile
//   Format(tiles, lane)        starts to read consecutive chunks, the first at the start of a tile
//   unpack(a, chunk)           gives a chunk's 16 registers; the whole warp must call it
#pragma once
#include "common/common.cuh"

constexpr u32 twice(u16 bits) { return bits * 0x10001u; }
constexpr u32 ONE = twice(0x3c00);
constexpr u32 PLUS_1024 = twice(0x6400);  // ORed with an integer n below 1024, it gives 1024 + n.
// The pair of subnormals -n * 2^-24.
constexpr u32 minus_subnormal(u16 n) { return twice(0x8000 | n); }

// The two rows of the file that a lane draws on. What lies past their ends reads as zeros.
struct FileRows {
  const u8* start[2];
  int bytes[2];
  float lift[2];

  DEV u32 byte(int r, int at) const { return at < bytes[r] ? start[r][at] : 0; }
  DEV u32 word16(int r, int at) const { return at < bytes[r] ? *(const u16*)(start[r] + at) : 0; }
  DEV float half(int r, int at) const { return widen(word16(r, at)); }
  DEV float lifted(int r, int at) const { return half(r, at) * lift[r]; }
};

// This lane's four quants of the step that starts at `column`, one to a byte.
template <class Format> DEV u32 quad(const FileRows& rows, int r, int column) {
  auto at = [&](int offset) { return Format::quant(rows, r, column + 2 * (threadIdx.x % 4) + offset); };
  return at(0) | at(8) << 8 | at(1) << 16 | at(9) << 24;
}

// A chunk's quants of four or five bits. Row 1's come out times 16, which its slope must undo.
template <int BITS> struct Nibbles {
  static constexpr int BYTES = BITS * 128;

  // Where in each half of a lane's extra word the fifth bits of register `i` of a step lie.
  static constexpr int fifth_bit(int step, int i) { return step / 2 * 8 + step % 2 * 2 + i / 2 + i % 2 * 4; }

  template <class Format> DEV static void pack(u8* to, const FileRows& rows, int column) {
    const int lane = threadIdx.x % 32;
    u32 fifths = 0;
    UNROLL for (int step = 0; step < 4; step++) {
      const u32 quads[2] = {quad<Format>(rows, 0, column + 16 * step), quad<Format>(rows, 1, column + 16 * step)};
      ((u32*)to)[4 * lane + step] = (quads[0] & 0x0f0f0f0f) | (quads[1] & 0x0f0f0f0f) << 4;
      UNROLL for (int i = 0; i < 4; i++) fifths |= (quads[i % 2] >> (i / 2 * 8 + 4) & twice(1)) << fifth_bit(step, i);
    }
    if (BITS == 5) ((u32*)(to + 512))[lane] = fifths;
  }

  // Slopes and offsets are indexed by r, and hold one half for each 32 columns.
  DEV static void unpack(u32* a, const u8* from, int lane, const u32* slopes, const u32* offsets) {
    const uint4 loaded = ((const uint4*)from)[lane];
    const u32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
    const u32 fifths = BITS == 5 ? ((const u32*)(from + 512))[lane] : 0;
    UNROLL for (int step = 0; step < 4; step++)
      UNROLL for (int i = 0; i < 4; i++) {
        const int r = i % 2, down = fifth_bit(step, i) - (4 + 4 * r);
        const u32 fifth = (down < 0 ? fifths << -down : fifths >> down) & twice(0x10 << 4 * r);
        const u32 quants = (words[step] >> i / 2 * 8 & twice(0x0f << 4 * r)) | fifth;
        a[4 * step + i] = hfma(quants, splat(slopes[r], step / 2), splat(offsets[r], step / 2));
      }
  }
};
