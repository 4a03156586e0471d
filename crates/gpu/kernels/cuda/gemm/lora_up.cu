// The up projections of the LoRA adapters beside one fused GEMM, in inference. Each segment has an input of
// its own: a down projection's f32 rows, times the token's scale for each rank if it has such.
//
// Grid:  (work tiles of all segments, tiles of TOKENS tokens).
// Warps: together they round the input to f16. Then each multiplies one row tile, which it has loaded while
//        the previous kernel ran.
// From LoraUpConfig: Segments, whose K_STEP is all of their K tiles, and TOKENS.
#include "gemm/epilogue.cuh"
#include "launch.h"

constexpr int WARPS = THREADS / 32;

// Shared memory holds each token's scale, and then its row. The padding avoids bank conflicts.
template <class Seg> constexpr int PITCH = 128 * Seg::K_STEP + 16;
constexpr int ROWS_OFFSET = 4 * TOKENS;

template <class Seg> DEV void stage_input(const Args& args, int live_rows) {
  static_assert(ROWS_OFFSET + TOKENS * PITCH<Seg> <= SHARED_BYTES);
  constexpr int OWN = TOKENS / WARPS, VALUES = 2 * Seg::K_STEP;
  const F32Rows &input = args.inputs[Seg::INDEX], &factors = args.scales[Seg::INDEX];
  const int lane = threadIdx.x % 32, first = warp_index() * OWN;
  float values[OWN][VALUES];
  UNROLL
  for (int i = 0; i < OWN * VALUES; i++) {
    const int row = blockIdx.y * TOKENS + first + i / VALUES, column = i % VALUES / 2 * 64 + 2 * lane + i % 2;
    const bool exists = row < live_rows && column < Seg::RANK;
    values[i / VALUES][i % VALUES] =
        (exists ? input.row(row)[column] : 0) * (exists && factors.first ? factors.row(row)[column] : 1);
  }
  UNROLL
  for (int token = 0; token < OWN; token++) {
    float amax = 0;
    UNROLL
    for (int i = 0; i < VALUES; i++) amax = fmaxf(amax, fabsf(values[token][i]));
    const float scale = operand_scale(warp_reduce<Max>(amax)), inverse = fast_reciprocal(scale);
    if (!lane) ((float*)shared_memory)[first + token] = scale;
    u32* pairs = (u32*)(shared_memory + ROWS_OFFSET + (first + token) * PITCH<Seg>)+lane;
    UNROLL
    for (int i = 0; i < VALUES; i += 2)
      pairs[16 * i] = pack_half2(values[token][i] * inverse, values[token][i + 1] * inverse);
  }
}

KERNEL(lora_up, 2) {
  pdl_launch_dependents();
  const int live_rows = *args.live_rows, first_row = blockIdx.y * TOKENS, lane = threadIdx.x % 32;
  if (first_row && first_row >= live_rows) return;
  Segments::with_work_tile(blockIdx.x, args.segments,
                           [&](auto segment, const SegmentData& data, int work_tile) {
    using Seg = decltype(segment);
    const int wanted = work_tile * WARPS + warp_index(), row_tile = min(wanted, Seg::ROW_TILES - 1);
    const typename Seg::Format format(data.tiles + u64(row_tile) * Seg::K_STEP_BYTES, lane);
    u32 weights[16 * Seg::K_STEP];
    UNROLL
    for (int k_tile = 0; k_tile < Seg::K_STEP; k_tile++) format.dequantize(weights + 16 * k_tile, k_tile);
    const float2 inverse_scales = ((const float2*)data.inverse_scales)[8 * row_tile + lane / 4];
    pdl_wait(args.timestamp);
    stage_input<Seg>(args, live_rows);
    __syncthreads();
    if (wanted >= Seg::ROW_TILES) return;

    const TileEpilogue<Seg, 1> output(data, inverse_scales, {}, 0, row_tile, first_row,
                                      live_rows - first_row);
    const u32 rows = shared_address(shared_memory) + ROWS_OFFSET + lane / 8 % 2 * 16;
    UNROLL
    for (int first = 0; first < TOKENS; first += 16) {
      float acc[8] = {};
      UNROLL
      for (int step = 0; step < ceil_div(Seg::RANK, 16); step++) {
        u32 b[4];
        ldmatrix(b, rows + (first + lane / 16 * 8 + lane % 8) * PITCH<Seg> + 32 * step);
        mma_16x16(acc, weights + 4 * step, b[0], b[1], b[2], b[3]);
      }
      const float* scales = (const float*)shared_memory + first + lane % 4 * 2;
      output.store(acc, first, scales);
      output.store(acc + 4, first + 8, scales + 8);
    }
  });
}
