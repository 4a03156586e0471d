// Turns rows of the file into the resident layout. One block for each strip.
// Rows r = 0 come from `even` and rows r = 1 from `odd`, so that a gate and its up projection can be interleaved.
#include "quant/formats.cuh"
#include "launch.h"

KERNEL(repack, 1) {
  constexpr int WARPS = THREADS / 32, TILE_BYTES = Format::TILE_CHUNKS * Format::CHUNK_BYTES;
  const int lane = threadIdx.x % 32, warp = warp_index(), pair = 8 * blockIdx.x + lane / 4;
  const u64 offset = u64(pair) * args.pair_bytes;
  FileRows rows{{args.even + offset, args.odd + offset},
                {pair < args.even_rows ? args.row_bytes : 0, pair < args.odd_rows ? args.row_bytes : 0},
                {}};

  float (*largest)[16] = (float (*)[16])shared_memory;
  UNROLL for (int r = 0; r < 2; r++) {
    float top = 0x1p-60f;
    for (int column = 32 * (4 * warp + lane % 4); column < 64 * args.k_tiles; column += 128 * WARPS)
      top = fmaxf(top, Format::largest(rows, r, column));
    top = across_lanes<Max, 1, 4>(top);
    if (lane % 4 == 0) largest[warp][lane / 4 * 2 + r] = top;
  }
  __syncthreads();
  UNROLL for (int r = 0; r < 2; r++) {
    float top = 0;
    for (int other = 0; other < WARPS; other++) top = fmaxf(top, largest[other][lane / 4 * 2 + r]);
    rows.lift[r] = __uint_as_float(__float_as_uint(60000 / top) & 0x7f800000);
    if (!warp && lane % 4 == 0) args.inverse_scales[2 * pair + r] = Format::UNIT / rows.lift[r];
  }

  const int tiles = args.k_tiles / Format::TILE_CHUNKS;
  for (int tile = warp; tile < tiles; tile += WARPS)
    Format::pack(args.tiles + (u64(blockIdx.x) * tiles + tile) * TILE_BYTES, rows, 64 * Format::TILE_CHUNKS * tile);
}
