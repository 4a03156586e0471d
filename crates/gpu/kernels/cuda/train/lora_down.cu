// The down projections of the LoRA adapters that share an input: a GEMM with at most 64 weight rows, which
// is bound by reading that input. Each result is stored as f32 rows, for its gradient, and as the operand
// that gemm.cu multiplies by the up projection.
//
// Grid:  one block for each 16 tokens.
// Warps: they take batches of K tiles round-robin, and add up their sums at the end.
// From LoraDownConfig: K_TILES, ADAPTERS, RANK. Each adapter's rows start a new row tile.
#include "quant/floats.cuh"
#include "launch.h"

constexpr int WARPS = THREADS / 32, PADDED_RANK = ceil_div(RANK, 16) * 16, ROWS = ADAPTERS * PADDED_RANK;
// RDNA needs more registers for a product's operands.
constexpr int BATCH = RDNA ? 1 : ROWS == 16 ? 4 : ROWS < 64 ? 2 : 1;
// A warp's shared memory holds a K tile of the input, and in the end its sums.
constexpr int WARP_BYTES = 16 * 64 * 4;
static_assert(ROWS <= 64 && WARPS * WARP_BYTES <= SHARED_BYTES);

// A lane's part of one K tile.
struct KTile {
  uint4 input[4];
  u32 weights[ROWS / 16][16];

  // The operand's tiles hold the 16 rows end to end, already swizzled.
  DEV void load(const Args& args, int k_tile, int live_rows) {
    const int lane = threadIdx.x % 32, left = k_tile < K_TILES ? live_rows - 16 * blockIdx.x - lane / 8 : 0;
    const uint4* vectors = (const uint4*)args.input.at<64 * K_TILES>(16 * blockIdx.x, 64 * k_tile) + lane;
    UNROLL
    for (int i = 0; i < 4; i++) {
      input[i] = {};
      if (4 * i < left) input[i] = vectors[32 * i];
    }
    const F16 format(args.tiles + min(k_tile, K_TILES - 1) * F16::K_TILE_BYTES, lane);
    UNROLL
    for (int tile = 0; tile < ROWS / 16; tile++) format.dequantize(weights[tile], tile * K_TILES);
  }

  DEV void accumulate(float* acc, u32 staged) const {
    const int lane = threadIdx.x % 32;
    UNROLL
    for (int i = 0; i < 4; i++) ((uint4*)shared_pointer(staged))[32 * i + lane] = input[i];
    __syncwarp();
    UNROLL
    for (int step = 0; step < 4; step++) {
      u32 b[4];
      ldmatrix(b, staged + 128 * (lane / 16 * 8 + lane % 8) + 16 * ((2 * step + lane / 8 % 2) ^ lane % 8));
      UNROLL
      for (int tile = 0; tile < ROWS / 16; tile++)
        mma_16x16(acc + 8 * tile, weights[tile] + 4 * step, b[0], b[1], b[2], b[3]);
    }
    __syncwarp();
  }
};

KERNEL(lora_down, 1) {
  pdl_launch_dependents();
  const int live_rows = *args.live_rows, lane = threadIdx.x % 32, warp = warp_index();
  pdl_wait(args.timestamp);
  if (int(16 * blockIdx.x) >= live_rows) return;
  // Few loads are in flight at a time, so each must be short.
  for (int line = threadIdx.x; line < 16 * K_TILES; line += THREADS)
    prefetch_l2(args.input.at<64 * K_TILES>(16 * blockIdx.x + line % 16, line / 16 * 64));
  for (int line = blockIdx.x * THREADS + threadIdx.x; line < ROWS * K_TILES; line += gridDim.x * THREADS)
    prefetch_l2(args.tiles + 128 * line);
  // In the end a warp has every WARPS-th token, and a lane two columns of each adapter.
  float input_scales[16 / WARPS];
  float2 inverse_scales[ADAPTERS];
  UNROLL
  for (int i = 0; i < 16 / WARPS; i++) input_scales[i] = args.input.scale(16 * blockIdx.x + i * WARPS + warp);
  UNROLL
  for (int i = 0; i < ADAPTERS; i++)
    inverse_scales[i] = ((const float2*)args.inverse_scales)[i * PADDED_RANK / 2 + lane % (PADDED_RANK / 2)];

  float acc[ROWS / 2] = {};
  NO_UNROLL
  for (int first = warp; first < K_TILES; first += BATCH * WARPS) {
    KTile tiles[BATCH];
    UNROLL
    for (int i = 0; i < BATCH; i++) tiles[i].load(args, first + i * WARPS, live_rows);
    UNROLL
    for (int i = 0; i < BATCH; i++)
      tiles[i].accumulate(acc, shared_address(shared_memory) + warp * WARP_BYTES);
  }

  float (*sums)[16][64] = (float (*)[16][64])shared_memory;
  UNROLL
  for (int i = 0; i < ROWS / 2; i++)
    sums[warp][i / 4 % 2 * 8 + lane % 4 * 2 + i % 2][i / 8 * 16 + lane / 4 * 2 + i / 2 % 2] = acc[i];
  __syncthreads();

  UNROLL
  for (int item = 0; item < 16 / WARPS * ADAPTERS; item++) {
    const int adapter = item % ADAPTERS, token = item / ADAPTERS * WARPS + warp,
              row = 16 * blockIdx.x + token;
    if (row >= live_rows) return;
    float values[2] = {};
    UNROLL
    for (int i = 0; i < 2; i++) {
      const int column = adapter * PADDED_RANK + 2 * lane + i;
      if (2 * lane + i >= RANK) continue;
      UNROLL
      for (int from = 0; from < WARPS; from++) values[i] += sums[from][token][column];
      values[i] *=
          (i ? inverse_scales[adapter].y : inverse_scales[adapter].x) * input_scales[item / ADAPTERS];
      args.out.row(row)[column] = values[i];
    }
    const float scale = operand_scale(warp_reduce<Max>(fmaxf(fabsf(values[0]), fabsf(values[1]))));
    const float inverse = fast_reciprocal(scale);
    *(u32*)args.operands[adapter].at<64>(row, 2 * lane) =
        pack_half2(values[0] * inverse, values[1] * inverse);
    if (!lane) args.operands[adapter].scales[row] = scale;
  }
}
