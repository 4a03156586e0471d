// What the two product kernels share. A product has one input and one or more parts: matrices
// of one format each, whose sums end in one way.
#pragma once
#include "quant/formats.cuh"

enum Epilogue { Plain, Capped, SiluGated, GeluGated };

// A gated part has a gate in its even rows and the up projection in its odd ones, and writes the
// operand of the next product. STEP chunks of a strip travel together. The kernel deals the part
// out in SHARES: blocks or tiles. In training, `matmul` adds an adapter of RANK.
template <int PART_INDEX, class PartFormat, Epilogue PART_EPILOGUE, int PART_ROWS, int PART_STEP, int PART_SHARES, int PART_RANK> struct Segment {
  using Format = PartFormat;
  static constexpr Epilogue EPILOGUE = PART_EPILOGUE;
  static constexpr int ROWS = PART_ROWS, STRIPS = ceil_div(ROWS, 16), STEP = PART_STEP, SHARES = PART_SHARES, RANK = PART_RANK;
  static constexpr int INDEX = PART_INDEX;  // in its product
  static constexpr int STEP_BYTES = STEP * Format::CHUNK_BYTES;
};

struct SegmentData {
  const u8* tiles;
  const float* inverse_scales;
  Output out;
  alignas(8) float cap;
};

template <class... Each> struct SegmentList {
  static constexpr int SHARES = (Each::SHARES + ...);

  // Calls visit(part, its data, the share's number within it).
  template <class Visit> DEV static void with_share(int share, const SegmentData* data, Visit visit) {
    (void)((share < Each::SHARES ? (visit(Each{}, *data, share), true) : (share -= Each::SHARES, ++data, false)) || ...);
  }
};

// Stores a warp's sums of one strip, for eight rows of the input at a time. Lane 4g + t has rows 2t and 2t + 1.
template <class P, int HEADS> struct StripOutput {
  static constexpr bool GATED = P::EPILOGUE == SiluGated || P::EPILOGUE == GeluGated;
  static constexpr int WIDTH = HEADS * P::ROWS / (GATED ? 2 : 1);
  const SegmentData& part;
  float2 inverse_scales;
  const u32 thread = unhoisted(threadIdx.x);
  int column, live_rows;
  u16* operand;
  float* values;

  // Rows count from `first_row`, which starts a tile of the input.
  DEV StripOutput(const SegmentData& part, float2 inverse_scales, int head, int strip, int first_row, int live_rows)
      : part(part), inverse_scales(inverse_scales), column(16 * strip + thread % 32 / 4 * 2), live_rows(live_rows) {
    if (GATED) operand = part.out.operand.at<WIDTH>(first_row + thread % 32 / 4, head * (P::ROWS / 2) + 8 * strip + 2 * (thread % 4));
    else values = part.out.values + u64(first_row) * WIDTH + head * P::ROWS + column;
  }

  // `scales` are those of the lane's two rows.
  DEV void store(const float* sums, int first, const float* scales) const {
    const int t = thread % 4;
    if constexpr (GATED) {
      auto gated = [&](int i) {
        const float gate = sums[i] * (inverse_scales.x * scales[i]), up = sums[i + 2] * (inverse_scales.y * (scales[i] / OPERAND_SCALE));
        return (P::EPILOGUE == SiluGated ? silu(gate) : gelu(gate)) * up;
      };
      const u32 pair = transposed(halves(gated(0), gated(1)));
      if (first + int(thread % 32 / 4) < live_rows) *(u32*)(operand + part.out.operand.further<WIDTH>(first)) = pair;
    } else {
      UNROLL for (int i = 0; i < 2; i++)
        if (first + 2 * t + i < live_rows) store_row(values + u64(2 * t) * WIDTH + u64(first + i) * WIDTH, sums + i, scales[i]);
    }
  }

  // To any rows instead. A negative one is left out.
  DEV void scatter(const float* sums, const int* rows, const float* scales) const {
    UNROLL for (int i = 0; i < 2; i++)
      if (rows[i] >= 0) store_row(values + u64(u32(rows[i])) * WIDTH, sums + i, scales[i]);
  }

  DEV void store_row(float* to, const float* sums, float scale) const {
    if (P::ROWS % 16 && column >= P::ROWS) return;
    float even = sums[0] * (inverse_scales.x * scale), odd = sums[2] * (inverse_scales.y * scale);
    if (P::EPILOGUE == Capped) even = capped(even, part.cap), odd = capped(odd, part.cap);
    if (P::ROWS % 2 == 0) *(float2*)to = {even, odd};
    else if (to[0] = even, column + 1 < P::ROWS) to[1] = odd;
  }
};
