// What `matmul` needs to add an adapter's expansion to a part's sums, as one more chunk of the same product.
#pragma once
#include "gemm/f16_matrix.cuh"
#include "gemm/epilogue.cuh"
#include "common/accumulator.cuh"

// Both are one chunk wide: a parameter, and the rows that it expands.
struct Lora {
  const u8* tiles;
  Operand narrow;
};

// A template, as only the arguments of a launch with an adapter have the member.
template <class P, class Arguments> DEV const Lora& low_rank_of(const Arguments& args) { return args.loras[P::INDEX]; }

// A warp's share for one tile. It is fetched before the tile's other chunks, which hide the wait.
template <int TOKENS> struct Expansion {
  static constexpr int SCALES = ceil_div(TOKENS, 32);
  u32 weights[16];
  float relifts[TileSums::ROWS], scales[SCALES];

  DEV void fetch(const Lora& low_rank, const SegmentData& data, int strip, int first_row, int lane) {
    F16(low_rank.tiles + strip * F16::CHUNK_BYTES, lane).unpack(weights, 0);
    // An instruction has a strip's even rows first.
    UNROLL for (int r = 0; r < TileSums::ROWS; r++) relifts[r] = data.inverse_scales[16 * strip + TileSums::row(r) % 8 * 2 + TileSums::row(r) / 8] * FRESH_LIFT;
    UNROLL for (int i = 0; i < SCALES; i++) scales[i] = low_rank.narrow.scales[first_row + (32 * i + lane) % TOKENS];
  }

  // Gives the sums the expansion's lift and scales for their own. In f32 that loses nothing, whatever the sizes.
  template <bool SCALED> DEV void adopt(float* sums, float2& inverse_scales, float* row_scales) const {
    UNROLL for (int i = 0; i < SCALES; i++) row_scales[i] = __fdividef(SCALED ? row_scales[i] : OPERAND_SCALE, scales[i]);
    UNROLL for (int n = 0; n < TOKENS / 2 / TileSums::ROWS; n++) {
      const int column = TileSums::column(TileSums::index(0, n));
      const float ratio = __shfl_sync(~0u, row_scales[column / 32], column % 32 + TileSums::first_column());
      UNROLL for (int r = 0; r < TileSums::ROWS; r++) sums[TileSums::index(r, n)] *= ratio * relifts[r];
    }
    UNROLL for (int i = 0; i < SCALES; i++) row_scales[i] = scales[i];
    inverse_scales = {1 / FRESH_LIFT, 1 / FRESH_LIFT};
  }
};
