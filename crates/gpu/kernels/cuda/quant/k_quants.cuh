// The K-quants: 256 weights with one f16 scale and small integer scales below it. Lane t decodes the
// scales of chunk t alone, and the four lanes of a row share them by shuffles.
#pragma once
#include "quant/layout.cuh"

DEV u32 of_chunk(u32 own, int chunk) { return __shfl_sync(~0u, own, chunk, 4); }
// The low six bits of each half, less 32, and divided by 2^down.
DEV u32 six_bit_scales(u32 bits, int down = 0) { return hfma(blend(twice(63), bits, PLUS_1024), ONE - twice(down << 10), twice(0xe420 - (down << 10))); }

// Q4_K and Q5_K.
template <int BITS> struct WithMins {
  using Quants = Nibbles<BITS>;
  static constexpr int BLOCK_BYTES = 16 + 32 * BITS, TILE_CHUNKS = 4, CHUNK_BYTES = 4 * BLOCK_BYTES;
  static constexpr float UNIT = 0x1p24f;
  struct Tile {
    u8 quants[4][Quants::BYTES];
    u32 scales[32];  // [lane]. For each 32 columns, 16 bits: row 0's scale (6), row 1's (6), low 4 of row 1's min.
    u16 mins[32];    // [lane]. For each 32 columns, 8 bits: row 0's min (6), high 2 of row 1's.
    uint2 d[8];      // [g]. For each row, the lifted pair (d, -dmin).
  };
  static_assert(sizeof(Tile) == TILE_CHUNKS * CHUNK_BYTES);

  DEV static u32 quant(const FileRows& rows, int r, int column) {
    const int block = column / 256 * BLOCK_BYTES, k = column % 256;
    const u32 low = rows.byte(r, block + BLOCK_BYTES - 128 + k / 64 * 32 + k % 32) >> k / 32 % 2 * 4 & 15;
    return BITS == 4 ? low : low | (rows.byte(r, block + 16 + k % 32) >> k / 32 & 1) << 4;
  }
  DEV static float largest(const FileRows& rows, int r, int column) {
    const int block = column / 256 * BLOCK_BYTES;
    return fmaxf(63 * fabsf(rows.half(r, block)), fabsf(rows.half(r, block + 2)));
  }
  DEV static void pack(u8* tile, const FileRows& rows, int column) {
    const int lane = threadIdx.x % 32, block = column / 256 * BLOCK_BYTES;
    Tile& to = *(Tile*)tile;
    ROLLED for (int chunk = 0; chunk < 4; chunk++) Quants::template pack<WithMins>(to.quants[chunk], rows, column + 64 * chunk);
    u32 scales = 0, mins = 0;
    UNROLL for (int i = 0; i < 2; i++) {
      const int sub = 2 * (lane % 4) + i;
      auto byte = [&](int r, int at) { return rows.byte(r, block + at + sub); };
      auto scale = [&](int r) { return sub < 4 ? byte(r, 4) & 63 : (byte(r, 8) & 15) | byte(r, 0) >> 6 << 4; };
      auto min = [&](int r) { return sub < 4 ? byte(r, 8) & 63 : byte(r, 8) >> 4 | byte(r, 4) >> 6 << 4; };
      scales |= (scale(0) | scale(1) << 6 | (min(1) & 15) << 12) << 16 * i;
      mins |= (min(0) | min(1) >> 4 << 6) << 8 * i;
    }
    to.scales[lane] = scales;
    to.mins[lane] = mins;
    auto d = [&](int r) { return halves(rows.lifted(r, block), -rows.lifted(r, block + 2)); };
    if (lane % 4 == 0) to.d[lane / 4] = {d(0), d(1)};
  }

  const Tile& tile;
  int lane;
  u32 slopes[2], offsets[2];
  DEV WithMins(const u8* tiles, int lane) : tile(*(const Tile*)tiles), lane(lane) {
    constexpr u32 SIX_BITS = twice(63), MINUS_1024 = twice(0xe400), SIXTEENTH = twice(0x2c00), MINUS_64 = twice(0xd400);
    const u32 scales = tile.scales[lane], mins = __byte_perm(tile.mins[lane], 0, 0x4140);
    const uint2 d = tile.d[lane / 4];
    slopes[0] = hmul(hfma(blend(SIX_BITS, scales, PLUS_1024), ONE, MINUS_1024), splat(d.x, 0));
    slopes[1] = hmul(hfma(blend(SIX_BITS, scales >> 6, PLUS_1024), SIXTEENTH, MINUS_64), splat(d.y, 0));
    offsets[0] = hmul(mins & SIX_BITS, splat(d.x, 1));
    offsets[1] = hmul(blend(twice(15), scales >> 12, mins >> 2) & SIX_BITS, splat(d.y, 1));
  }
  DEV void unpack(u32* a, int chunk) const {
    const u32 chunk_slopes[2] = {of_chunk(slopes[0], chunk), of_chunk(slopes[1], chunk)};
    const u32 chunk_offsets[2] = {of_chunk(offsets[0], chunk), of_chunk(offsets[1], chunk)};
    Quants::unpack(a, tile.quants[chunk], lane, chunk_slopes, chunk_offsets);
  }
};
using Q4K = WithMins<4>;
using Q5K = WithMins<5>;

struct Q6K {
  static constexpr int BLOCK_BYTES = 210, SCALES = 192, D = 208, TILE_CHUNKS = 4, CHUNK_BYTES = 4 * BLOCK_BYTES;
  static constexpr float UNIT = 0x1p24f;
  struct Tile {
    // [chunk][lane]. A word for each row and each of steps 0 to 2. Step 3 hides in their bytes' top two bits.
    uint4 steps01[4][32];
    uint2 step2[4][32];
    uint2 scales[32];  // [lane]. For each row, a byte for each step: its scale plus 128.
    u32 d[8];          // [g]. Both rows' lifted d.
  };
  static_assert(sizeof(Tile) == TILE_CHUNKS * CHUNK_BYTES);

  DEV static u32 quant(const FileRows& rows, int r, int column) {
    const int block = column / 256 * BLOCK_BYTES, k = column % 256;
    const u32 low = rows.byte(r, block + k / 128 * 64 + k % 64) >> k / 64 % 2 * 4 & 15;
    return low | (rows.byte(r, block + 128 + k / 128 * 32 + k % 32) >> k / 32 % 4 * 2 & 3) << 4;
  }
  DEV static float largest(const FileRows& rows, int r, int column) { return 128 * fabsf(rows.half(r, column / 256 * BLOCK_BYTES + D)); }
  DEV static void pack(u8* tile, const FileRows& rows, int column) {
    const int lane = threadIdx.x % 32, block = column / 256 * BLOCK_BYTES;
    Tile& to = *(Tile*)tile;
    ROLLED for (int chunk = 0; chunk < 4; chunk++) {
      auto of_step = [&](int r, int step) { return quad<Q6K>(rows, r, column + 64 * chunk + 16 * step); };
      const u32 last[2] = {of_step(0, 3), of_step(1, 3)};
      auto word = [&](int r, int step) { return of_step(r, step) | (last[r] >> 2 * step & 0x03030303) << 6; };
      to.steps01[chunk][lane] = {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
      to.step2[chunk][lane] = {word(0, 2), word(1, 2)};
    }
    auto scales = [&](int r) {
      const int at = block + SCALES + 4 * (lane % 4);
      return (rows.word16(r, at) | rows.word16(r, at + 2) << 16) ^ 0x80808080;
    };
    to.scales[lane] = {scales(0), scales(1)};
    if (lane % 4 == 0) to.d[lane / 4] = halves(rows.lifted(0, block + D), rows.lifted(1, block + D));
  }

  const Tile& tile;
  int lane;
  u32 slopes[2][2];  // [r][step / 2], a step in each half
  DEV Q6K(const u8* tiles, int lane) : tile(*(const Tile*)tiles), lane(lane) {
    constexpr u32 MINUS_1152 = twice(0xe480);
    const uint2 scales = tile.scales[lane];
    const u32 d = tile.d[lane / 4];
    UNROLL for (int r = 0; r < 2; r++)
      UNROLL for (int i = 0; i < 2; i++) {
        const u32 plus_1152 = __byte_perm(r ? scales.y : scales.x, PLUS_1024, i ? 0x5352 : 0x5150);
        slopes[r][i] = hmul(hfma(plus_1152, ONE, MINUS_1152), splat(d, r));
      }
  }
  DEV void unpack(u32* a, int chunk) const {
    const uint4 early = tile.steps01[chunk][lane];
    const uint2 late = tile.step2[chunk][lane];
    u32 words[2][4] = {{early.x, early.z, late.x}, {early.y, early.w, late.y}};
    UNROLL for (int r = 0; r < 2; r++) {
      u32* word = words[r];
      word[3] = blend(0x03030303, word[0] >> 6, blend(0x0c0c0c0c, word[1] >> 4, word[2] >> 2));
      UNROLL for (int pair = 0; pair < 2; pair++) {
        const u32 slope = of_chunk(slopes[r][pair], chunk), offset = hmul(slope, minus_subnormal(32));
        UNROLL for (int odd = 0; odd < 2; odd++)
          UNROLL for (int upper = 0; upper < 2; upper++) {
            const int step = 2 * pair + odd;
            a[4 * step + 2 * upper + r] = hfma(word[step] >> 8 * upper & twice(63), splat(slope, odd), splat(offset, odd));
          }
      }
    }
  }
};
