// IQ4_NL, IQ4_XS and MXFP4, whose four bits choose among unevenly spaced values. A lane has a word of
// quants for each step of a chunk.
#pragma once
#include "quant/k_quants.cuh"

// The quant of a column, among the 16 bytes at `nibbles` that hold its 32.
DEV u32 nibble(const FileRows& rows, int r, int nibbles, int column) { return rows.byte(r, nibbles + column % 16) >> column / 16 % 2 * 4 & 15; }

// A word has row 0's quad in its low half and row 1's in its high one, so that each is a selector of bytes.
struct Nonlinear {
  static constexpr int BYTES = 512;

  template <class Format> DEV static void pack(u8* to, const FileRows& rows, int column) {
    ROLLED for (int step = 0; step < 4; step++) {
      const u32 quads[2] = {quad<Format>(rows, 0, column + 16 * step), quad<Format>(rows, 1, column + 16 * step)};
      ((u32*)to)[4 * (threadIdx.x % 32) + step] = __byte_perm(quads[0] | quads[0] >> 4, quads[1] | quads[1] >> 4, 0x6420);
    }
  }

  // Slopes are indexed by r, and hold one half for each 32 columns.
  DEV static void unpack(u32* a, const u8* from, int lane, const u32* slopes) {
    constexpr u32 PLUS_128[4] = {0x3f2d1801, 0x766a5d4f, 0xa6998d81, 0xf1d9c5b5};  // ggml's 16 values
    const uint4 loaded = ((const uint4*)from)[lane];
    const u32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
    const u32 offsets[2] = {hmul(slopes[0], minus_subnormal(128)), hmul(slopes[1], minus_subnormal(128))};
    UNROLL for (int step = 0; step < 4; step++) {
      const u32 within = words[step] & 0x77777777, sides = (words[step] >> 1 & 0x44444444) | 0x32103210;
      UNROLL for (int r = 0; r < 2; r++) {
        const u32 low = __byte_perm(PLUS_128[0], PLUS_128[1], within >> 16 * r), high = __byte_perm(PLUS_128[2], PLUS_128[3], within >> 16 * r);
        const u32 values = __byte_perm(low, high, sides >> 16 * r);
        UNROLL for (int upper = 0; upper < 2; upper++)
          a[4 * step + 2 * upper + r] = hfma(__byte_perm(values, 0, upper ? 0x4341 : 0x4240), splat(slopes[r], step / 2), splat(offsets[r], step / 2));
      }
    }
  }
};

// A chunk is its quants, then for each g the scales of both rows' two blocks.
struct IQ4NL {
  static constexpr int BLOCK_BYTES = 18, TILE_CHUNKS = 1, CHUNK_BYTES = 32 * BLOCK_BYTES;
  static constexpr float UNIT = 0x1p24f;

  DEV static u32 quant(const FileRows& rows, int r, int column) { return nibble(rows, r, column / 32 * BLOCK_BYTES + 2, column); }
  DEV static float largest(const FileRows& rows, int r, int column) { return fabsf(rows.half(r, column / 32 * BLOCK_BYTES)); }
  DEV static void pack(u8* tile, const FileRows& rows, int column) {
    Nonlinear::pack<IQ4NL>(tile, rows, column);
    const int block = column / 32 * BLOCK_BYTES;
    auto both = [&](int r) { return halves(rows.lifted(r, block), rows.lifted(r, block + BLOCK_BYTES)); };
    if (threadIdx.x % 4 == 0) ((uint2*)(tile + Nonlinear::BYTES))[threadIdx.x % 32 / 4] = {both(0), both(1)};
  }

  const u8* tiles;
  int lane;
  DEV IQ4NL(const u8* tiles, int lane) : tiles(tiles), lane(lane) {}
  DEV void unpack(u32* a, int chunk) const {
    const u8* from = tiles + chunk * CHUNK_BYTES;
    const uint2 d = ((const uint2*)(from + Nonlinear::BYTES))[lane / 4];
    const u32 slopes[2] = {d.x, d.y};
    Nonlinear::unpack(a, from, lane, slopes);
  }
};

struct IQ4XS {
  static constexpr int BLOCK_BYTES = 136, TILE_CHUNKS = 4, CHUNK_BYTES = 4 * BLOCK_BYTES;
  static constexpr float UNIT = 0x1p24f;
  struct Tile {
    u8 quants[4][Nonlinear::BYTES];
    u16 scales[32];     // [lane]. For each 32 columns, 8 bits: row 0's scale plus 32, and the high 2 bits of row 1's.
    u8 low_scales[32];  // [lane]. For each 32 columns, the low 4 bits of row 1's.
    u32 d[8];           // [g]. Both rows' lifted d.
  };
  static_assert(sizeof(Tile) == TILE_CHUNKS * CHUNK_BYTES);

  DEV static u32 quant(const FileRows& rows, int r, int column) { return nibble(rows, r, column / 256 * BLOCK_BYTES + 8 + column % 256 / 32 * 16, column); }
  DEV static float largest(const FileRows& rows, int r, int column) { return 32 * fabsf(rows.half(r, column / 256 * BLOCK_BYTES)); }
  DEV static void pack(u8* tile, const FileRows& rows, int column) {
    const int lane = threadIdx.x % 32, block = column / 256 * BLOCK_BYTES;
    Tile& to = *(Tile*)tile;
    ROLLED for (int chunk = 0; chunk < 4; chunk++) Nonlinear::pack<IQ4XS>(to.quants[chunk], rows, column + 64 * chunk);
    auto high = [&](int r, int i) { return rows.word16(r, block + 2) >> (4 * (lane % 4) + 2 * i) & 3; };
    auto byte = [&](int i) { return (rows.byte(0, block + 4 + lane % 4) >> 4 * i & 15) | high(0, i) << 4 | high(1, i) << 6; };
    to.scales[lane] = byte(0) | byte(1) << 8;
    to.low_scales[lane] = rows.byte(1, block + 4 + lane % 4);
    if (lane % 4 == 0) to.d[lane / 4] = halves(rows.lifted(0, block), rows.lifted(1, block));
  }

  const Tile& tile;
  int lane;
  u32 slopes[2];
  DEV IQ4XS(const u8* tiles, int lane) : tile(*(const Tile*)tiles), lane(lane) {
    const u32 scales = __byte_perm(tile.scales[lane], 0, 0x4140), d = tile.d[lane / 4];
    slopes[0] = hmul(six_bit_scales(scales), splat(d, 0));
    slopes[1] = hmul(six_bit_scales(blend(twice(15), tile.low_scales[lane] * 0x1001, scales >> 2)), splat(d, 1));
  }
  DEV void unpack(u32* a, int chunk) const {
    const u32 chunk_slopes[2] = {of_chunk(slopes[0], chunk), of_chunk(slopes[1], chunk)};
    Nonlinear::unpack(a, tile.quants[chunk], lane, chunk_slopes);
  }
};

// A quant is a tiny float. With its sign in bit 15 and the rest in bits 9 to 11, it is an f16 worth 2^-14 of that.
struct MXFP4 {
  static constexpr int BLOCK_BYTES = 17, TILE_CHUNKS = 1, CHUNK_BYTES = 32 * BLOCK_BYTES;
  static constexpr float UNIT = 0x1p14f;
  static constexpr u32 SIGNS = 0x80808080, MAGNITUDES = 0x0e0e0e0e;
  struct Chunk {
    uint4 quants[32];  // [lane]. Row 0 lies as an f16's high byte wants it. Row 1 has its sign in bit 0, and the rest in 4 to 6.
    u32 scales[8];     // [g]. For each 32 columns and then each row, the high byte of the lifted scale.
  };

  DEV static u32 quant(const FileRows& rows, int r, int column) { return nibble(rows, r, column / 32 * BLOCK_BYTES + 1, column); }
  DEV static float largest(const FileRows& rows, int r, int column) { return __uint_as_float(rows.byte(r, column / 32 * BLOCK_BYTES) << 23); }
  DEV static void pack(u8* tile, const FileRows& rows, int column) {
    const int lane = threadIdx.x % 32;
    Chunk& to = *(Chunk*)tile;
    ROLLED for (int step = 0; step < 4; step++) {
      const u32 quads[2] = {quad<MXFP4>(rows, 0, column + 16 * step), quad<MXFP4>(rows, 1, column + 16 * step)};
      ((u32*)&to.quants[lane])[step] =
          (quads[0] << 4 & SIGNS) | (quads[0] << 1 & MAGNITUDES) | (quads[1] >> 3 & SIGNS >> 7) | (quads[1] << 4 & MAGNITUDES << 3);
    }
    auto both = [&](int r) { return halves(largest(rows, r, column) * rows.lift[r], largest(rows, r, column + 32) * rows.lift[r]); };
    if (lane % 4 == 0) to.scales[lane / 4] = __byte_perm(both(0), both(1), 0x7351);
  }

  const Chunk* chunks;
  int lane;
  DEV MXFP4(const u8* tiles, int lane) : chunks((const Chunk*)tiles), lane(lane) {}
  DEV void unpack(u32* a, int chunk) const {
    const uint4 loaded = chunks[chunk].quants[lane];
    const u32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w}, scales = chunks[chunk].scales[lane / 4];
    UNROLL for (int r = 0; r < 2; r++) {
      const u32 slopes = __byte_perm(scales, 0, r ? 0x3414 : 0x2404);
      UNROLL for (int step = 0; step < 4; step++) {
        const u32 bytes = r ? blend(SIGNS, words[step] << 7, words[step] >> 3) : words[step];
        UNROLL for (int upper = 0; upper < 2; upper++)
          a[4 * step + 2 * upper + r] = hmul(bytes << (8 - 8 * upper) & twice(0x8e00), splat(slopes, step / 2));
      }
    }
  }
};
