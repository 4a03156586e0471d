// The types with a codebook, from a `Coding` that codebooks.rs writes out. A tile keeps the file's blocks,
// with only their units lifted: for each 16 bits of a block and then each g, a word with both rows'.
// Codebooks stay in global memory, and so in the L1 cache.
#pragma once
#include "quant/layout.cuh"

template <int FIELD_SPAN, int FIELD_WIDTH, int START, int STEP, int PERIOD> struct Field {
  static constexpr int SPAN = FIELD_SPAN, WIDTH = FIELD_WIDTH;
  static constexpr int bit(int column) { return START + column / SPAN / 4 * PERIOD + column / SPAN % 4 * STEP; }

  // Both rows', each in its half. The fields `further` on must lie in the same 16 bits.
  template <class Words> DEV static u32 read(Words words, int column, int further = 0) {
    if (!WIDTH) return 0;
    const int word = bit(column) / 16, shift = bit(column) % 16;
    const u32 low = words(word) >> shift >> further * STEP;
    return (shift + WIDTH > 16 ? blend(twice(0xffff >> shift), low, words(word + 1) << (16 - shift)) : low) & twice((1 << WIDTH) - 1);
  }
};

template <class C> struct Coded {
  static constexpr int TILE_CHUNKS = 4, CHUNK_BYTES = 4 * C::BLOCK_BYTES;
  static constexpr float UNIT = 0x1p24f * C::FACTOR;

  template <class Words> DEV static u32 units_of(Words words) {
    if (C::Unit::bit(192) == 12) return words(0);
    u32 units = 0;
    UNROLL for (int i = 0; i < 4; i++) units |= C::Unit::read(words, 64 * i) << 4 * i;
    return units;
  }
  DEV static float largest(const FileRows& rows, int r, int column) {
    const u32 unit = units_of([&](int word) { return rows.word16(r, column / 256 * C::BLOCK_BYTES + 2 * word); });
    return (2 << C::Scale::WIDTH) * fabsf(widen(unit));
  }
  DEV static void pack(u8* tile, const FileRows& rows, int column) {
    const int lane = threadIdx.x % 32, block = column / 256 * C::BLOCK_BYTES;
    auto words = [&](int word) { return rows.word16(0, block + 2 * word) | rows.word16(1, block + 2 * word) << 16; };
    const u32 units = units_of(words), lifted = halves(widen(units, 0) * rows.lift[0], widen(units, 1) * rows.lift[1]);
    ROLLED for (int word = lane % 4; word < C::BLOCK_BYTES / 2; word += 4) {
      u32 both = words(word);
      UNROLL for (int i = 0; i < 4; i++) {
        const int bit = C::Unit::bit(64 * i);
        if (bit / 16 == word) both = blend(twice(15) << bit % 16, lifted >> 4 * i << bit % 16, both);
      }
      ((u32*)tile)[8 * word + lane / 4] = both;
    }
  }

  const u32* own;
  int t;
  DEV Coded(const u8* tiles, int lane) : own((const u32*)tiles + lane / 4), t(lane % 4) {}
  DEV void unpack(u32* a, int chunk) const {
    constexpr int PAIRS = C::Index::SPAN / 2;  // in an entry
    auto words = [&](int word) { return own[8 * word]; };
    const u32 units = units_of(words);
    const u16* pairs = (const u16*)C::codebook() + t % PAIRS;
    UNROLL for (int run = 0; run < 8; run++) {
      const int column = 64 * chunk + 8 * run;
      const u32 slopes = hmul(hfma(C::Scale::read(words, column) | PLUS_1024, twice(0x4000), twice(0xe7ff)), units);  // 2 * scale + 1
      const int entry = PAIRS == 4 ? 0 : t / PAIRS;
      const u32 indices = C::Index::read(words, column, entry) | C::IndexHigh::read(words, column, entry) << C::Index::WIDTH;
      const u32 both_signs = C::Signs::read(words, column);
      UNROLL for (int r = 0; r < 2; r++) {
        const u32 values = __byte_perm(pairs[PAIRS * u16(indices >> 16 * r)], 0, 0x4140);
        if constexpr (C::Signs::WIDTH == 1) {
          const u32 offsets = hmul(slopes, minus_subnormal(C::BIAS - 1) + 2 * both_signs);
          a[2 * run + r] = hfma(values, splat(slopes, r), splat(offsets, r));
        } else {
          u32 signs = u16(both_signs >> 16 * r);
          if (C::Signs::WIDTH == 7) signs += __popc(signs) << 7;
          a[2 * run + r] = hmul(values ^ (signs * (0x40008000 >> 2 * t) & twice(0x8000)), splat(slopes, r));
        }
      }
    }
  }
};
