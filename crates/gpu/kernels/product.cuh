// What the two product kernels share. A product has one input and one or more parts: matrices
// of one format each, whose sums end in one way.
#pragma once
#include "formats/all.cuh"

enum Ending { Plain, Capped, SiluGated, GeluGated };

// A gated part has a gate in its even rows and the up projection in its odd ones, and writes the
// operand of the next product. STEP chunks of a strip travel together. The kernel deals the part
// out in SHARES: blocks or tiles.
template <class PartFormat, Ending PART_ENDING, int PART_ROWS, int PART_STEP, int PART_SHARES> struct Part {
  using Format = PartFormat;
  static constexpr Ending ENDING = PART_ENDING;
  static constexpr int ROWS = PART_ROWS, STRIPS = ceil_div(ROWS, 16), STEP = PART_STEP, SHARES = PART_SHARES;
  static constexpr int STEP_BYTES = STEP * Format::CHUNK_BYTES;
};

struct PartData {
  const u8* tiles;
  const float* unlift;
  Result out;
  alignas(8) float cap;
};

template <class... Each> struct PartList {
  static constexpr int SHARES = (Each::SHARES + ...);

  // Calls visit(part, its data, the share's number within it).
  template <class Visit> DEV static void with_share(int share, const PartData* data, Visit visit) {
    (void)((share < Each::SHARES ? (visit(Each{}, *data, share), true) : (share -= Each::SHARES, ++data, false)) || ...);
  }
};

// Where eight columns of sums belong.
struct Placement {
  int head, first_row, live_rows;
  const int* scatter;  // If not null, it gives the row of f32 results, or a negative number for none.
};

// Stores a warp's sums of one strip and eight rows of the input. `scale` is that of the lane's two rows.
template <class P, int HEADS>
DEV void finish(const PartData& part, const float* sums, float2 unlift, float2 scale, int strip, Placement place) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float even[2] = {sums[0] * unlift.x * scale.x, sums[1] * unlift.x * scale.y};
  float odd[2] = {sums[2] * unlift.y * scale.x, sums[3] * unlift.y * scale.y};
  if constexpr (P::ENDING == SiluGated || P::ENDING == GeluGated) {
    auto gated = [&](int i) { return (P::ENDING == SiluGated ? silu(even[i]) : gelu(even[i])) * (odd[i] / OPERAND_SCALE); };
    const u32 pair = transposed(halves(gated(0), gated(1)));
    const int column = place.head * (P::ROWS / 2) + 8 * strip + 2 * t;
    if (g < place.live_rows) *(u32*)part.out.operand.at<HEADS * P::ROWS / 2>(place.first_row + g, column) = pair;
  } else {
    const int column = 16 * strip + 2 * g;
    UNROLL for (int i = 0; i < 2; i++) {
      const int row = place.scatter ? place.scatter[place.first_row + 2 * t + i] : place.first_row + 2 * t + i;
      if (2 * t + i >= place.live_rows || (place.scatter && row < 0) || (P::ROWS % 16 && column >= P::ROWS)) continue;
      if (P::ENDING == Capped) even[i] = capped(even[i], part.cap), odd[i] = capped(odd[i], part.cap);
      float* to = part.out.values + (u64(row) * HEADS + place.head) * P::ROWS + column;
      if (P::ROWS % 2 == 0) *(float2*)to = {even[i], odd[i]};
      else if (to[0] = even[i], column + 1 < P::ROWS) to[1] = odd[i];
    }
  }
}
