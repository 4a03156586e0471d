// Q2_K and Q3_K. Each step has a scale of its own, shared by shuffles as in k_quants.cuh.
#pragma once
#include "quant/k_quants.cuh"

// The bit pair of column k of a block, among the 64 bytes at `pairs`.
DEV u32 bit_pair(const FileRows& rows, int r, int pairs, int k) { return rows.byte(r, pairs + k / 128 * 32 + k % 32) >> k / 32 % 4 * 2 & 3; }

struct Q2K {
  static constexpr int BLOCK_BYTES = 84, D = 80, TILE_CHUNKS = 4, CHUNK_BYTES = 4 * BLOCK_BYTES;
  static constexpr float UNIT = 0x1p24f;
  struct Tile {
    uint2 quants[4][32];  // [chunk][lane]. A word for two steps, with bit pair 2 * (step % 2) + r of each byte for a step's row.
    uint2 scales[32];     // [lane]. For each row, the file's bytes of steps 0, 2, 1 and 3.
    uint2 d[8];           // [g]. For each row, the lifted pair (d, -dmin).
  };
  static_assert(sizeof(Tile) == TILE_CHUNKS * CHUNK_BYTES);

  DEV static u32 quant(const FileRows& rows, int r, int column) { return bit_pair(rows, r, column / 256 * BLOCK_BYTES + 16, column % 256); }
  DEV static float largest(const FileRows& rows, int r, int column) {
    const int block = column / 256 * BLOCK_BYTES;
    return fmaxf(15 * fabsf(rows.half(r, block + D)), fabsf(rows.half(r, block + D + 2)));
  }
  DEV static void pack(u8* tile, const FileRows& rows, int column) {
    const int lane = threadIdx.x % 32, block = column / 256 * BLOCK_BYTES;
    Tile& to = *(Tile*)tile;
    ROLLED for (int pair = 0; pair < 8; pair++) {
      u32 word = 0;
      UNROLL for (int i = 0; i < 4; i++) word |= quad<Q2K>(rows, i % 2, column + 32 * pair + i / 2 * 16) << 2 * i;
      ((u32*)&to.quants[pair / 2][lane])[pair % 2] = word;
    }
    auto scales = [&](int r) { return __byte_perm(rows.word16(r, block + 4 * (lane % 4)), rows.word16(r, block + 4 * (lane % 4) + 2), 0x5140); };
    to.scales[lane] = {scales(0), scales(1)};
    auto d = [&](int r) { return halves(rows.lifted(r, block + D), -rows.lifted(r, block + D + 2)); };
    if (lane % 4 == 0) to.d[lane / 4] = {d(0), d(1)};
  }

  const Tile& tile;
  int lane;
  u32 slopes[2][2], offsets[2][2];  // [r][step / 2], a step in each half
  DEV Q2K(const u8* tiles, int lane) : tile(*(const Tile*)tiles), lane(lane) {
    const uint2 both_scales = tile.scales[lane], both_d = tile.d[lane / 4];
    UNROLL for (int r = 0; r < 2; r++)
      UNROLL for (int pair = 0; pair < 2; pair++) {
        const u32 scales = (r ? both_scales.y : both_scales.x) >> 8 * pair, d = r ? both_d.y : both_d.x;
        // Quants are not shifted down, so they come out times 1, 4, 16 or 64.
        const u32 down = 2 * r | (2 * r + 4) << 16;
        slopes[r][pair] = hmul(hfma(blend(twice(15), scales, PLUS_1024), ONE - (down << 10), twice(0xe400) - (down << 10)), splat(d, 0));
        offsets[r][pair] = hmul(scales >> 4 & twice(15), splat(d, 1));
      }
  }
  DEV void unpack(u32* a, int chunk) const {
    const uint2 words = tile.quants[chunk][lane];
    UNROLL for (int pair = 0; pair < 2; pair++)
      UNROLL for (int r = 0; r < 2; r++) {
        const u32 slope = of_chunk(slopes[r][pair], chunk), offset = of_chunk(offsets[r][pair], chunk);
        UNROLL for (int odd = 0; odd < 2; odd++)
          UNROLL for (int upper = 0; upper < 2; upper++) {
            const u32 quants = (pair ? words.y : words.x) >> 8 * upper & twice(3 << (4 * odd + 2 * r));
            a[8 * pair + 4 * odd + 2 * upper + r] = hfma(quants, splat(slope, odd), splat(offset, odd));
          }
      }
  }
};

struct Q3K {
  static constexpr int BLOCK_BYTES = 110, SCALES = 96, D = 108, TILE_CHUNKS = 4, CHUNK_BYTES = 4 * BLOCK_BYTES;
  static constexpr float UNIT = 0x1p24f;
  struct Tile {
    // [chunk][lane]. A word for each of steps 0 to 2, with row 1 in the high nibbles. Step 3 hides in the nibbles' top bits.
    uint2 steps01[4][32];
    u32 step2[4][32];
    // [lane]. For the even steps 24 bits, and 24 for the odd ones: four scales plus 32, in the order [r][step / 2].
    u32 scales_low[32];
    u16 scales_high[32];
    u32 d[8];  // [g]. Both rows' lifted d.
  };
  static_assert(sizeof(Tile) == TILE_CHUNKS * CHUNK_BYTES);

  DEV static u32 quant(const FileRows& rows, int r, int column) {
    const int block = column / 256 * BLOCK_BYTES, k = column % 256;
    return bit_pair(rows, r, block + 32, k) | (rows.byte(r, block + k % 32) >> k / 32 & 1) << 2;
  }
  DEV static float largest(const FileRows& rows, int r, int column) { return 32 * fabsf(rows.half(r, column / 256 * BLOCK_BYTES + D)); }
  DEV static void pack(u8* tile, const FileRows& rows, int column) {
    const int lane = threadIdx.x % 32, block = column / 256 * BLOCK_BYTES;
    Tile& to = *(Tile*)tile;
    ROLLED for (int chunk = 0; chunk < 4; chunk++) {
      auto of_step = [&](int step) {
        const int at = column + 64 * chunk + 16 * step;
        return quad<Q3K>(rows, 0, at) | quad<Q3K>(rows, 1, at) << 4;
      };
      const u32 last = of_step(3);
      auto word = [&](int step) { return of_step(step) | (last >> step & 0x11111111) << 3; };
      to.steps01[chunk][lane] = {word(0), word(1)};
      to.step2[chunk][lane] = word(2);
    }
    u32 scales[2] = {};
    UNROLL for (int i = 0; i < 8; i++) {
      const int r = i / 4, group = 4 * (lane % 4) + i % 4;
      const u32 low = rows.byte(r, block + SCALES + group % 8) >> group / 8 * 4 & 15;
      scales[i % 2] |= (low | (rows.byte(r, block + SCALES + 8 + group % 4) >> group / 4 * 2 & 3) << 4) << i / 2 * 6;
    }
    to.scales_low[lane] = __byte_perm(scales[0], scales[1], 0x5410);
    to.scales_high[lane] = __byte_perm(scales[0], scales[1], 0x62);
    if (lane % 4 == 0) to.d[lane / 4] = halves(rows.lifted(0, block + D), rows.lifted(1, block + D));
  }

  const Tile& tile;
  int lane;
  u32 slopes[2][2];  // [r][step / 2], a step in each half
  DEV Q3K(const u8* tiles, int lane) : tile(*(const Tile*)tiles), lane(lane) {
    const u32 low = tile.scales_low[lane], high = __byte_perm(tile.scales_high[lane], 0, 0x4140), d = tile.d[lane / 4];
    const u32 scales[4] = {low, low >> 6, blend(twice(15), low >> 12, high << 4), high >> 2};
    UNROLL for (int i = 0; i < 4; i++) slopes[i / 2][i % 2] = hmul(six_bit_scales(scales[i], i / 2 * 4), splat(d, i / 2));
  }
  DEV void unpack(u32* a, int chunk) const {
    const uint2 early = tile.steps01[chunk][lane];
    u32 words[4] = {early.x, early.y, tile.step2[chunk][lane]};
    words[3] = blend(0x11111111, words[0] >> 3, blend(0x22222222, words[1] >> 2, words[2] >> 1));
    UNROLL for (int r = 0; r < 2; r++)
      UNROLL for (int pair = 0; pair < 2; pair++) {
        const u32 slope = of_chunk(slopes[r][pair], chunk), offset = hmul(slope, minus_subnormal(4 << 4 * r));
        UNROLL for (int odd = 0; odd < 2; odd++)
          UNROLL for (int upper = 0; upper < 2; upper++) {
            const int step = 2 * pair + odd;
            a[4 * step + 2 * upper + r] = hfma(words[step] >> 8 * upper & twice(7 << 4 * r), splat(slope, odd), splat(offset, odd));
          }
      }
  }
};
