// How out_prod.cu reads either of its sides. A source's Held is a tile of TERMS by WIDE values in the block's registers:
//   fetch(held, k)      starts to load the terms from k on. What lies outside the side is zero.
//   each(held, visit)   calls visit(term, column, two or four neighbours) for this thread's share
#pragma once
#include "quant/formats.cuh"

struct OutProdInput {
  const u8* first;
  const float* scales;
  u64 along_width, along_terms, along_inner, along_outer;
  alignas(8) int width;
  alignas(8) int inner_repeats;
  alignas(8) int outer_repeats;

  DEV u64 start(u32 inner, u32 outer) const { return inner / inner_repeats * along_inner + outer / outer_repeats * along_outer; }
};

// Where a thread's `i`th run of RUN neighbours lies. Neighbouring lanes go along the terms if TERMS_FIRST.
template <int TERMS, int WIDE, int RUN, bool TERMS_FIRST = false> struct Runs {
  static constexpr int ALL = TERMS * WIDE / RUN, OWN = ceil_div(ALL, THREADS), ACROSS = TERMS_FIRST ? TERMS : WIDE / RUN;
  // So all of a thread's runs lie in one line, a constant distance apart, and their addresses take no registers.
  static_assert(THREADS % ACROSS == 0);
  static constexpr int TERM_STEP = TERMS_FIRST ? 0 : THREADS / ACROSS, COLUMN_STEP = TERMS_FIRST ? RUN * THREADS / ACROSS : 0;
  DEV static bool exists(int i) { return (i + 1) * THREADS <= ALL || threadIdx.x + i * THREADS < ALL; }
  DEV static int term(int i) { return (TERMS_FIRST ? threadIdx.x % ACROSS : threadIdx.x / ACROSS) + i * TERM_STEP; }
  DEV static int column(int i) { return RUN * (TERMS_FIRST ? threadIdx.x / ACROSS : threadIdx.x % ACROSS) + i * COLUMN_STEP; }
};

enum Access { Vectors, VectorsOnce, Scalars, ScalarsAlongK };

// Floats or halves with any strides, counted in values. Quads are aligned floats, read Once if no other block needs them.
template <int TERMS, int WIDE, class Value, Access ACCESS> struct Strided {
  using Own = Runs<TERMS, WIDE, 4, ACCESS == ScalarsAlongK>;
  const OutProdInput& side;
  const Value* first;  // The thread's first value, and how far the side reaches from there.
  int columns, terms;
  using Held = float4[Own::OWN];

  DEV Strided(const OutProdInput& side, u32 inner, u32 outer, int column, int terms)
      : side(side),
        first((const Value*)side.first + side.start(inner, outer) + (column + Own::column(0)) * side.along_width + Own::term(0) * side.along_terms),
        columns(side.width - column - Own::column(0)),
        terms(terms - Own::term(0)) {}
  DEV static float widened(float value) { return value; }
  DEV static float widened(u16 bits) { return widen(bits); }
  DEV void fetch(Held& quads, int k) const {
    const Value* row = first + k * side.along_terms;
    UNROLL for (int i = 0; i < Own::OWN; i++, row += Own::TERM_STEP * side.along_terms) {
      auto is_inside = [&](int offset) { return Own::exists(i) && i * Own::TERM_STEP < terms - k && i * Own::COLUMN_STEP + offset < columns; };
      auto single = [&](int offset) { return is_inside(offset) ? widened(row[(i * Own::COLUMN_STEP + offset) * side.along_width]) : 0; };
      if constexpr (ACCESS == Vectors) quads[i] = is_inside(0) ? *(const float4*)row : float4{};
      else if constexpr (ACCESS == VectorsOnce) quads[i] = is_inside(0) ? load_once((const float4*)row) : float4{};
      else quads[i] = {single(0), single(1), single(2), single(3)};
    }
  }
  template <class Visit> DEV void each(const Held& quads, Visit visit) const {
    UNROLL for (int i = 0; i < Own::OWN; i++)
      if (Own::exists(i)) visit(Own::term(i), Own::column(i), quads[i].x, quads[i].y, quads[i].z, quads[i].w);
  }
};

// An operand, whose rows are the terms. `along_terms` is its shift.
template <int TERMS, int WIDE, int PADDED_WIDTH> struct OperandRows {
  using Own = Runs<TERMS, WIDE, 8>;
  const u8* first;
  Operand operand;
  int first_column, terms;
  struct Held {
    uint4 eights[Own::OWN];
    float scales[Own::OWN];
  };

  DEV OperandRows(const OutProdInput& side, u32, u32, int column, int terms)
      : first(side.first), operand{(u16*)first, (float*)side.scales, int(side.along_terms)}, first_column(column), terms(terms) {}
  DEV void fetch(Held& held, int k) const {
    UNROLL for (int i = 0; i < Own::OWN; i++) {
      const int row = k + Own::term(i), column = first_column + Own::column(0);
      const bool is_inside = Own::exists(i) && row < terms && column < PADDED_WIDTH;
      held.eights[i] = is_inside ? *(const uint4*)operand.at<PADDED_WIDTH>(row, column) : uint4{};
      held.scales[i] = is_inside ? operand.scale(row) : 0;
    }
  }
  template <class Visit> DEV void each(const Held& held, Visit visit) const {
    UNROLL for (int i = 0; i < Own::OWN; i++) {
      const float scale = held.scales[i];
      auto quad = [&](int offset, u32 low, u32 high) {
        visit(Own::term(i), Own::column(i) + offset, widen(low) * scale, widen(low, 1) * scale, widen(high) * scale, widen(high, 1) * scale);
      };
      if (Own::exists(i)) quad(0, held.eights[i].x, held.eights[i].y), quad(4, held.eights[i].z, held.eights[i].w);
    }
  }
};

// A resident matrix, whose rows are the terms. A strip has `along_terms` chunks, and entries are counted in strips.
template <int TERMS, int WIDE, class Format> struct ResidentRows {
  static constexpr int WARPS = THREADS / 32, ALL = TERMS / 16 * (WIDE / 64), OWN = ceil_div(ALL, WARPS);
  const OutProdInput& side;
  const u8* first;
  u64 first_strip;
  int first_chunk, terms, warp, lane;
  struct Held {
    u32 pairs[OWN][16];
    float2 unlifts[OWN];
  };

  DEV ResidentRows(const OutProdInput& side, u32 inner, u32 outer, int column, int terms)
      : side(side), first(side.first), first_strip(side.start(inner, outer)), first_chunk(column / 64), terms(terms), warp(warp_index()), lane(threadIdx.x % 32) {}
  DEV void fetch(Held& held, int k) const {
    UNROLL for (int i = 0; i < OWN; i++) {
      const int job = warp + i * WARPS, term = k + job / (WIDE / 64) * 16, chunk = first_chunk + job % (WIDE / 64);
      UNROLL for (int j = 0; j < 16; j++) held.pairs[i][j] = 0;
      held.unlifts[i] = {};
      if (job >= ALL || term >= terms || chunk >= int(side.along_terms)) continue;
      const u64 strip = first_strip + term / 16;
      const int within = chunk % Format::TILE_CHUNKS;
      const Format format(first + (strip * side.along_terms + chunk - within) * Format::CHUNK_BYTES, lane);
      UNROLL for (int constant = 0; constant < Format::TILE_CHUNKS; constant++)
        if (within == constant) format.unpack(held.pairs[i], constant);
      held.unlifts[i] = ((const float2*)side.scales)[8 * strip + lane / 4];
    }
  }
  template <class Visit> DEV void each(const Held& held, Visit visit) const {
    UNROLL for (int i = 0; i < OWN; i++)
      UNROLL for (int j = 0; j < 16; j++) {
        const int job = warp + i * WARPS, term = job / (WIDE / 64) * 16 + lane / 4 * 2 + j % 2;
        const float inverse_scales = j % 2 ? held.unlifts[i].y : held.unlifts[i].x;
        if (job < ALL) visit(term, job % (WIDE / 64) * 64 + j / 2 * 8 + lane % 4 * 2, widen(held.pairs[i][j]) * inverse_scales, widen(held.pairs[i][j], 1) * inverse_scales);
      }
  }
};
