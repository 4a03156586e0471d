// F32, F16 and BF16, all resident as f16. The lift makes BF16's range fit, row by row.
#pragma once
#include "quant/layout.cuh"

template <int FILE_BYTES, bool BRAIN> struct Floats {
  static constexpr int TILE_CHUNKS = 1, CHUNK_BYTES = 2048;
  static constexpr float UNIT = 1;

  DEV static float value(const FileRows& rows, int r, int column) {
    const int at = column * FILE_BYTES;
    if (FILE_BYTES == 4) return __uint_as_float(rows.word16(r, at) | rows.word16(r, at + 2) << 16);
    return BRAIN ? __uint_as_float(rows.word16(r, at) << 16) : rows.half(r, at);
  }
  DEV static float largest(const FileRows& rows, int r, int column) {
    float top = 0;
    for (int i = 0; i < 32; i++) top = fmaxf(top, fabsf(value(rows, r, column + i)));
    return top;
  }
  DEV static void pack(u8* tile, const FileRows& rows, int column) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int step = 0; step < 4; step++) {
      auto pair = [&](int r, int offset) {
        const int at = column + 16 * step + 2 * (lane % 4) + offset;
        return halves(value(rows, r, at) * rows.lift[r], value(rows, r, at + 1) * rows.lift[r]);
      };
      ((uint4*)tile)[32 * step + lane] = {pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8)};
    }
  }

  const uint4* own;
  DEV Floats(const u8* tiles, int lane) : own((const uint4*)tiles + lane) {}
  DEV void unpack(u32* a, int chunk) const {
    UNROLL for (int step = 0; step < 4; step++, a += 4) {
      const uint4 loaded = own[128 * chunk + 32 * step];
      a[0] = loaded.x, a[1] = loaded.y, a[2] = loaded.z, a[3] = loaded.w;
    }
  }
};
using F32 = Floats<4, false>;
using F16 = Floats<2, false>;
using BF16 = Floats<2, true>;
