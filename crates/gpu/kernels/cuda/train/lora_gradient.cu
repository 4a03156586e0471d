// The gradient of a LoRA factor, an OUT_PROD with one thin input: out[column, rank] += sum over k of
// wide[k, column] * thin[k, rank]. It is bound by reading `wide`, which goes from an operand straight into
// the tensor cores' registers.
//
// Grid:  (tiles of 64 columns, tiles of 16 ranks).
// Warps: they take batches of rows round-robin, and add up their sums at the end.
// From LoraGradientConfig: WIDTH, RANK, and RANK_FIRST (whether ranks are the output's contiguous axis).
//
// An MMA may order its rows and columns in any way. Here lane 4g + t has rows 4t to 4t + 3 of a step, and
// column 8g + j in the jth product, so that it loads whole vectors. A row's scale goes into `thin`, which is
// rounded to f16 under a power of two that tracks its largest magnitude so far.
#include "common/common.cuh"
#include "launch.h"

constexpr int WARPS = THREADS / 32, PADDED_WIDTH = ceil_div(WIDTH, 64) * 64, BATCH = 2;
// The padding avoids bank conflicts.
constexpr int PITCH = 65;
static_assert(4 * WARPS * 16 * PITCH <= SHARED_BYTES);

// A lane's part of 16 rows.
struct Step {
  uint4 wide[4];
  float thin[4][2], scales[4];

  // The operand's tiles hold the 16 rows end to end.
  DEV void load(const Args& args, int first_row, int rows) {
    const int g = threadIdx.x % 32 / 4, own = threadIdx.x % 4 * 4, left = rows - first_row - own;
    const uint4* vectors = (const uint4*)args.wide.at<PADDED_WIDTH>(first_row, 64 * blockIdx.x) + 8 * own;
    const float* values = args.thin.row(first_row + own) + 16 * blockIdx.y + g;
    UNROLL
    for (int i = 0; i < 4; i++, values += args.thin.stride) {
      wide[i] = {}, scales[i] = OPERAND_SCALE, thin[i][0] = thin[i][1] = 0;
      if (i < left) wide[i] = vectors[8 * i + (g ^ (own + i) % 8)];
      if (i < left && args.wide.scales) scales[i] = args.wide.scales[first_row + own + i];
      UNROLL
      for (int r = 0; r < 2; r++)
        if (i < left && (RANK % 16 == 0 || 16 * blockIdx.y + 8 * r + g < RANK)) thin[i][r] = values[8 * r];
    }
  }

  // Returns the largest magnitude.
  DEV float apply_scales() {
    float amax = 0;
    UNROLL
    for (int i = 0; i < 8; i++) amax = fmaxf(amax, fabsf(thin[i / 2][i % 2] *= scales[i / 2]));
    return amax;
  }

  DEV void accumulate(float* acc, float factor) const {
    u32 a[4];
    UNROLL
    for (int i = 0; i < 4; i++)
      a[i] = pack_half2(thin[i / 2 * 2][i % 2] * factor, thin[i / 2 * 2 + 1][i % 2] * factor);
    auto word = [&](int i, int j) {
      return j < 2 ? j ? wide[i].y : wide[i].x : j < 3 ? wide[i].z : wide[i].w;
    };
    UNROLL
    for (int j = 0; j < 4; j++) {
      auto pair = [&](int i, u32 halves) { return __byte_perm(word(i, j), word(i + 1, j), halves); };
      mma_16x16(acc + 8 * j, a, pair(0, 0x5410), pair(2, 0x5410), pair(0, 0x7632), pair(2, 0x7632));
    }
  }
};

KERNEL(lora_gradient, 1) {
  pdl_launch_dependents();
  const int rows = *args.live_rows, lane = threadIdx.x % 32, warp = warp_index();
  // Few loads are in flight at a time, so each must be short.
  for (int row = threadIdx.x; row < rows; row += THREADS) {
    prefetch_l2(args.wide.at<PADDED_WIDTH>(row, 64 * blockIdx.x));
    if (row % gridDim.x == blockIdx.x) prefetch_l2(args.thin.row(row));
    if (row % 32 == 0 && args.wide.scales) prefetch_l2(args.wide.scales + row);
  }
  constexpr int OUTPUTS = 16 * 64 / THREADS;
  auto own_rank = [](int i) { return (RANK_FIRST ? threadIdx.x : (i * THREADS + threadIdx.x) / 64) % 16; };
  auto own_column = [](int i) { return (RANK_FIRST ? (i * THREADS + threadIdx.x) / 16 : threadIdx.x) % 64; };
  auto output = [&](int i) -> float* {
    const u64 rank = 16 * blockIdx.y + own_rank(i), column = 64 * blockIdx.x + own_column(i);
    return rank < RANK && column < WIDTH
               ? args.out + (RANK_FIRST ? column * RANK + rank : rank * WIDTH + column)
               : nullptr;
  };
  pdl_wait(args.timestamp);
  float totals[OUTPUTS];
  UNROLL
  for (int i = 0; i < OUTPUTS; i++) totals[i] = output(i) ? *output(i) : 0;

  float acc[32] = {}, scale = 0x1p-100f;
  NO_UNROLL
  for (int first = 16 * BATCH * warp; first < rows; first += 16 * BATCH * WARPS) {
    Step steps[BATCH];
    UNROLL
    for (int i = 0; i < BATCH; i++) steps[i].load(args, first + 16 * i, rows);
    float amax = scale;
    UNROLL
    for (int i = 0; i < BATCH; i++) amax = fmaxf(amax, steps[i].apply_scales());
    const float found = __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(amax)) & 0x7f800000);
    const float inverse = fast_reciprocal(found);
    UNROLL
    for (int i = 0; i < 32; i++) acc[i] *= scale * inverse;
    scale = found;
    UNROLL
    for (int i = 0; i < BATCH; i++) steps[i].accumulate(acc, 0x1p14f * inverse);
  }

  float (*sums)[16][PITCH] = (float (*)[16][PITCH])shared_memory;
  UNROLL
  for (int i = 0; i < 32; i++)
    sums[warp][lane / 4 + i / 2 % 2 * 8][8 * (lane % 4 * 2 + i % 2) + i / 4] = acc[i] * (0x1p-14f * scale);
  __syncthreads();
  UNROLL
  for (int i = 0; i < OUTPUTS; i++) {
    float total = 0;
    UNROLL
    for (int from = 0; from < WARPS; from++) total += sums[from][own_rank(i)][own_column(i)];
    if (output(i)) *output(i) = totals[i] + total;
  }
}
