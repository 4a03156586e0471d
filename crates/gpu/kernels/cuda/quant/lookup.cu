// Each row's entry of a table, read from the resident layout so that a tied head needs no copy.
// A warp unpacks one tile and keeps a sixteenth of it.
#include "quant/formats.cuh"
#include "launch.h"

KERNEL(lookup, 1) {
  constexpr int TILE_BYTES = Format::TILE_CHUNKS * Format::CHUNK_BYTES, TILES = ceil_div(COLUMNS, 64 * Format::TILE_CHUNKS);
  launch_next();
  const RowInfo info = args.rows[blockIdx.x];
  const int lane = threadIdx.x % 32, tile = blockIdx.y * (THREADS / 32) + warp_index();
  if (info.position < 0 || tile >= TILES) return;

  const Format format(args.tiles + (u64(info.token / 16) * TILES + tile) * TILE_BYTES, lane);
  const float inverse_scales = args.inverse_scales[info.token];
  u32 a[Format::TILE_CHUNKS * 16];
  UNROLL for (int chunk = 0; chunk < Format::TILE_CHUNKS; chunk++) format.unpack(a + 16 * chunk, chunk);

  pdl_wait(args.timestamp);
  if (lane / 4 != info.token % 16 / 2) return;
  UNROLL for (int i = 0; i < Format::TILE_CHUNKS * 8; i++)
    UNROLL for (int half = 0; half < 2; half++) {
      const int column = 64 * Format::TILE_CHUNKS * tile + 8 * i + 2 * (lane % 4) + half;
      if (column < COLUMNS) args.out.row(blockIdx.x)[column] = widen(info.token % 2 ? a[2 * i + 1] : a[2 * i], half) * inverse_scales;
    }
}
