// Unpacks a resident matrix into its transpose in F16, for one product of the backward pass.
// A block turns 64 rows of WIDE columns, a strip to each warp.
#include "quant/formats.cuh"
#include "gemm/f16_matrix.cuh"
#include "launch.h"

KERNEL(transpose, 1) {
  constexpr int WIDE = 256, PITCH = WIDE / 2 + 4;  // in pairs
  static_assert(THREADS == 128 && 64 * 4 * PITCH <= SHARED_BYTES);
  launch_next();
  const int lane = threadIdx.x % 32, warp = warp_index(), strip = 4 * blockIdx.y + warp, chunks = ceil_div(args.columns, 64);
  const bool exists = 16 * strip < args.rows;
  const float2 inverse_scales = exists ? ((const float2*)args.inverse_scales)[8 * strip + lane / 4] : float2{};
  u32* pairs = (u32*)shared_memory;
  UNROLL for (int first = 0; first < WIDE / 64; first += Format::TILE_CHUNKS) {
    const int chunk = blockIdx.x * (WIDE / 64) + first;
    if (chunk >= chunks) break;
    // A strip past the end repeats the first, times zero.
    const Format format(args.tiles + (u64(exists ? strip : 0) * chunks + chunk) * Format::CHUNK_BYTES, lane);
    UNROLL for (int within = 0; within < Format::TILE_CHUNKS; within++) {
      u32 a[16];
      format.unpack(a, within);
      UNROLL for (int i = 0; i < 16; i++) {
        const float factor = (i % 2 ? inverse_scales.y : inverse_scales.x) * FRESH_LIFT;
        pairs[(16 * warp + lane / 4 * 2 + i % 2) * PITCH + 32 * (first + within) + i / 2 * 4 + lane % 4] = halves(widen(a[i]) * factor, widen(a[i], 1) * factor);
      }
    }
  }
  __syncthreads();
  pdl_wait(args.timestamp);
  for (int to = blockIdx.x * (WIDE / 16) + warp; to < (blockIdx.x + 1) * (WIDE / 16) && 16 * to < args.columns; to += 4)
    store_chunk(args.to_tiles, args.to_inverse_scales, gridDim.y, to, blockIdx.y, [&](u32 row, u32 column) {
      const u32* upper = pairs + column % 64 * PITCH + row % WIDE / 2;
      return __byte_perm(upper[0], upper[PITCH], row % 2 ? 0x7632 : 0x5410);
    });
}
