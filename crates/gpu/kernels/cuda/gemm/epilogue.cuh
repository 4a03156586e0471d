// Shared by gemm.cu and gemv.cu: segments and their epilogues. A fused GEMM has one input and one or more
// segments, such as the Q, K and V projections. A segment is a weight matrix with its own format and
// epilogue.
#pragma once
#include "quant/formats.cuh"

// Capped applies a soft cap. The gated epilogues compute SwiGLU and GeGLU: the gate projection is in the even
// rows and the up projection in the odd rows, and the result is written as the next GEMM's operand.
// ClampedGated is SwiGLU as a Clamp describes it. SquaredRelu has no gate, and writes an operand too.
// CappedGated is capped(gate) * sigmoid(gate) * capped(up), whose caps are the ceilings of the Clamp.
// Gelu and GeluErf are like SquaredRelu, and first add the Clamp's gate_biases, of which each row has one.
enum Epilogue { Plain, Capped, SiluGated, GeluGated, ClampedGated, CappedGated, SquaredRelu, Gelu, GeluErf };

// silu(min(gate + bias, gate_ceiling) * inner_scale) * outer_scale * (clamp(up + bias) + up_offset)
struct Clamp {
  const float *gate_biases, *up_biases;  // [matrix][row], or null
  alignas(8) float gate_ceiling;
  alignas(8) float inner_scale;
  alignas(8) float outer_scale;
  alignas(8) float up_floor;
  alignas(8) float up_ceiling;
  alignas(8) float up_offset;

  // Comparisons, as fminf and fmaxf would hide a NaN.
  DEV float apply(float gate, float up) const {
    gate = gate > gate_ceiling ? gate_ceiling : gate;
    up = up < up_floor ? up_floor : up > up_ceiling ? up_ceiling : up;
    return silu(gate * inner_scale) * outer_scale * (up + up_offset);
  }
};

// A segment of ROWS weight rows.
//   K_STEP      the K tiles of a row tile that are loaded together, in one iteration of the main loop
//   WORK_TILES  the pieces that the rows are partitioned into: blocks in gemv.cu, output tiles in gemm.cu
//   RANK        the rank of the LoRA adapter that gemm.cu adds in training or lora_up.cu multiplies by, or 0
template <int INDEX_, class Format_, Epilogue EPILOGUE_, int ROWS_, int K_STEP_, int WORK_TILES_, int RANK_>
struct Segment {
  using Format = Format_;
  static constexpr Epilogue EPILOGUE = EPILOGUE_;
  static constexpr int ROWS = ROWS_;
  static constexpr int ROW_TILES = ceil_div(ROWS, 16);
  static constexpr int K_STEP = K_STEP_;
  static constexpr int WORK_TILES = WORK_TILES_;
  static constexpr int RANK = RANK_;
  static constexpr int INDEX = INDEX_;  // in its SegmentList
  static constexpr int K_STEP_BYTES = K_STEP * Format::K_TILE_BYTES;
};

// A segment's run-time arguments.
struct SegmentData {
  const u8* tiles;
  const float* inverse_scales;
  Output out;
  alignas(8) float cap;
  Clamp clamp;
};

// The biases of a gate row and its up row. `pair` counts such pairs over all matrices, as for inverse scales.
template <class Seg> DEV float2 load_biases(const SegmentData& data, u64 pair) {
  const Clamp& clamp = data.clamp;
  if (Seg::EPILOGUE >= Gelu) return {clamp.gate_biases[2 * pair], clamp.gate_biases[2 * pair + 1]};
  if (Seg::EPILOGUE != ClampedGated) return {};
  return {clamp.gate_biases ? clamp.gate_biases[pair] : 0, clamp.up_biases ? clamp.up_biases[pair] : 0};
}

template <class... Segs> struct SegmentList {
  static constexpr int WORK_TILES = (Segs::WORK_TILES + ...);

  // Finds the segment that contains a work tile, and calls visit(segment, its data, the index within it).
  template <class Visit> DEV static void with_work_tile(int work_tile, const SegmentData* data, Visit visit) {
    (void)((work_tile < Segs::WORK_TILES ? (visit(Segs{}, *data, work_tile), true)
                                         : (work_tile -= Segs::WORK_TILES, ++data, false)) ||
           ...);
  }
};

// Applies the scales and the epilogue to a warp's accumulators for one row tile, and stores them, eight input
// rows at a time. Lane 4g + t holds input rows 2t and 2t + 1 of weight rows 2g and 2g + 1.
template <class Seg, int HEADS> struct TileEpilogue {
  static constexpr bool TO_OPERAND = Seg::EPILOGUE != Plain && Seg::EPILOGUE != Capped;
  static constexpr bool GATED = TO_OPERAND && Seg::EPILOGUE < SquaredRelu;
  // An operand has whole K tiles. A GELU's may have row tiles to spare, which the last one fills with zeros.
  static constexpr int SPARE_TILES = Seg::EPILOGUE >= Gelu ? -Seg::ROW_TILES & 3 : 0;
  static constexpr int WIDTH = HEADS * Seg::ROWS / (GATED ? 2 : 1) + 16 * SPARE_TILES;
  const SegmentData& segment;
  float2 inverse_scales, biases;
  const u32 thread = no_hoist(threadIdx.x);
  int column, live_rows;
  u16 *operand, *odd_operand;
  float* values;

  // Input rows are counted from `first_row`, which is the start of an input tile.
  DEV TileEpilogue(const SegmentData& segment, float2 inverse_scales, float2 biases, int head, int row_tile,
                   int first_row, int live_rows)
      : segment(segment),
        inverse_scales(inverse_scales),
        biases(biases),
        column(16 * row_tile + thread % 32 / 4 * 2),
        live_rows(live_rows) {
    if (GATED)
      operand = segment.out.operand.at<WIDTH>(first_row + thread % 32 / 4,
                                              head * (Seg::ROWS / 2) + 8 * row_tile + 2 * (thread % 4));
    else if (TO_OPERAND) {
      operand = segment.out.operand.at<WIDTH>(first_row + 2 * (thread % 4), head * Seg::ROWS + column);
      odd_operand =
          segment.out.operand.at<WIDTH>(first_row + 2 * (thread % 4) + 1, head * Seg::ROWS + column);
    } else values = segment.out.values + u64(first_row) * WIDTH + head * Seg::ROWS + column;
  }

  // Stores the eight input rows from `first` on. `scales` are those of the lane's two rows.
  DEV void store(const float* acc, int first, const float* scales) const {
    const int t = thread % 4;
    if constexpr (GATED) {
      auto gated = [&](int i) {
        const float gate = acc[i] * (inverse_scales.x * scales[i]);
        if (Seg::EPILOGUE == ClampedGated)
          return segment.clamp.apply(gate + biases.x,
                                     acc[i + 2] * (inverse_scales.y * scales[i]) + biases.y) /
                 OPERAND_SCALE;
        if (Seg::EPILOGUE == CappedGated)
          return capped(gate, segment.clamp.gate_ceiling) * sigmoid(gate) *
                 capped(acc[i + 2] * (inverse_scales.y * scales[i]), segment.clamp.up_ceiling) /
                 OPERAND_SCALE;
        const float up = acc[i + 2] * (inverse_scales.y * (scales[i] / OPERAND_SCALE));
        return (Seg::EPILOGUE == SiluGated ? silu(gate) : gelu(gate)) * up;
      };
      const u32 pair = movmatrix_trans(pack_half2(gated(0), gated(1)));
      if (first + int(thread % 32 / 4) < live_rows)
        *(u32*)(operand + segment.out.operand.row_offset<WIDTH>(first)) = pair;
    } else if constexpr (TO_OPERAND) {
      auto activated = [](float x, float bias) {
        if (Seg::EPILOGUE == SquaredRelu) return x < 0 ? 0 : x * (x / OPERAND_SCALE);
        return (Seg::EPILOGUE == Gelu ? gelu(x + bias) : gelu_erf(x + bias)) / OPERAND_SCALE;
      };
      UNROLL
      for (int i = 0; i < 2; i++) {
        if (first + 2 * t + i >= live_rows) continue;
        u16* to = (i ? odd_operand : operand) + segment.out.operand.row_offset<WIDTH>(first);
        *(u32*)to = pack_half2(activated(acc[i] * (inverse_scales.x * scales[i]), biases.x),
                               activated(acc[i + 2] * (inverse_scales.y * scales[i]), biases.y));
        // The swizzle makes a row's tiles differ in two bits of their addresses.
        UNROLL
        for (int tile = 4 - SPARE_TILES; tile < 4; tile++)
          if (column >= Seg::ROWS - 16) *(u32*)(u64(to) ^ 32 * (tile ^ (3 - SPARE_TILES))) = 0;
      }
    } else {
      UNROLL
      for (int i = 0; i < 2; i++)
        if (first + 2 * t + i < live_rows)
          store_row(values + u64(2 * t) * WIDTH + u64(first + i) * WIDTH, acc + i, scales[i]);
    }
  }

  // Stores to arbitrary output rows instead, which undoes the sort of a MoE layer. Negative rows are skipped.
  DEV void scatter(const float* acc, const int* rows, const float* scales) const {
    UNROLL
    for (int i = 0; i < 2; i++)
      if (rows[i] >= 0) store_row(values + u64(u32(rows[i])) * WIDTH, acc + i, scales[i]);
  }

  // Stores a whole tile of TOKENS input rows. Element i of the arrays belongs to input row 32 * i + lane.
  template <int TOKENS, bool HAS_SCALES, bool SCATTERS>
  DEV void store_tile(const float* acc, const float* input_scales, const int* output_rows, int lane) const {
    UNROLL
    for (int row = 0; row < TOKENS; row += 8) {
      float scales[2];
      int rows[2];
      UNROLL
      for (int i = 0; i < 2; i++) {
        const int source = row % 32 + 2 * (lane % 4) + i;
        scales[i] = HAS_SCALES ? __shfl_sync(~0u, input_scales[row / 32], source) : OPERAND_SCALE;
        if (SCATTERS) rows[i] = __shfl_sync(~0u, output_rows[row / 32], source);
      }
      if constexpr (SCATTERS) scatter(acc + row / 2, rows, scales);
      else store(acc + row / 2, row, scales);
    }
  }

  DEV void store_row(float* to, const float* acc, float scale) const {
    if (Seg::ROWS % 16 && column >= Seg::ROWS) return;
    float even = acc[0] * (inverse_scales.x * scale), odd = acc[2] * (inverse_scales.y * scale);
    if (Seg::EPILOGUE == Capped) even = capped(even, segment.cap), odd = capped(odd, segment.cap);
    if (Seg::ROWS % 2 == 0) *(float2*)to = {even, odd};
    else if (to[0] = even, column + 1 < Seg::ROWS) to[1] = odd;
  }
};
