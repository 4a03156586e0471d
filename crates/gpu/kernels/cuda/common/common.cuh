// What all kernels share: the step's data, the f16 operand layout, and a few small functions.
#pragma once
#include "arch/ptx.cuh"

constexpr int PAGE_TOKENS = 16;
constexpr float LOG2_E = 1.44269504f;
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int least(int a, int b) { return a < b ? a : b; }

// ---- The step, as step_data.rs writes it. No kernel writes it, so it can be read at any time. ----

struct RowInfo {
  int token;
  int position;  // negative for a row that only pads the plan's capacity
  int table;     // where its sequence's pages start in the page table
  int span;
  int token_row;
};
struct SpanInfo {
  int first_row, rows;  // no rows: padding
  int position, table;
  int state_from, state_to;  // from a negative slot: from zeros
};
struct PageTable {
  const u32* pages;
  alignas(8) int pools;  // The pools' entries are interleaved.
  DEV u64 page(int table, int position) const { return pages[table + position / PAGE_TOKENS * pools]; }
};

// Returns once all earlier kernels have finished. Until then a kernel may read only weights, state
// and the step, and write nothing. The first block must call it, or that order breaks for later kernels.
DEV void pdl_wait(u64* stamp) {
  await_previous_grid();
  if (stamp && !(threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z)) *stamp = nanoseconds();
}

// ---- Operands: the f16 rows that tensor cores read ----
//
// Rows are interleaved in tiles of 2^shift as [tile][column / 64][row][64], and a row's 16-byte units
// are swizzled. So what a block needs is one run of bytes, and a plain copy of it suits wgmma and ldmatrix.

// Without scales of their own, values are stored divided by this, which leaves room up to 1e6.
constexpr float OPERAND_SCALE = 16;

struct Operand {
  u16* values;
  float* scales;  // one for each row, or null
  alignas(8) int shift;

  template <int WIDTH> DEV u16* at(u32 row, u32 column) const {
    const u32 within = row & ((1 << shift) - 1);
    const u32 in_tile = ((column / 64 << shift) + within) * 64 + (column % 64 ^ within % 8 * 8);
    return values + u64(row - within) * WIDTH + in_tile;
  }
  // How far on the same column lies, `rows` after a row. That is a multiple of eight, and the row is among
  // the first eight of an aligned run that holds both.
  template <int WIDTH> DEV u32 further(u32 rows) const {
    const u32 within = rows & ((1 << shift) - 1);
    return (rows - within) * WIDTH + within * 64;
  }
  DEV float scale(int row) const { return scales ? scales[row] : OPERAND_SCALE; }
};

// Where attention leaves its result: in the next product's operand if there is one, else as f32.
struct Output {
  Operand operand;
  float* values;

  // Calls each(store), where store(column, first, second) takes two neighbours, which it multiplies by `factor`.
  template <int WIDTH, class Each> DEV void store_row(int row, float factor, Each each) const {
    const float narrowing = factor / OPERAND_SCALE;
    if (values) each([&](u32 column, float first, float second) { *(float2*)(values + u64(row) * WIDTH + column) = {first * factor, second * factor}; });
    else each([&](u32 column, float first, float second) { *(u32*)operand.at<WIDTH>(row, column) = halves(first * narrowing, second * narrowing); });
  }
};

// Rows of f32 values.
struct F32Rows {
  float* first;
  alignas(8) int stride;
  DEV float* row(int index) const { return first + u64(index) * stride; }
};

#if !RDNA
// Two mma side by side, which are one instruction on RDNA: sums[16 x 16] += a * (b0 and b1, then b2 and b3).
DEV void mma16(float* sums, const u32* a, u32 b0, u32 b1, u32 b2, u32 b3) { mma(sums, a, b0, b1), mma(sums + 4, a, b2, b3); }
DEV void settle(float*, int) {}
#endif

// Keeps what follows from a value within its loop. AMD's compiler would compute it all ahead, and run out of registers.
DEV u32 unhoisted(u32 value) {
  if (RDNA) pin(value);
  return value;
}

// ---- Arithmetic ----

DEV float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(x * -LOG2_E)); }
DEV float silu(float x) { return x * sigmoid(x); }
DEV float gelu(float x) { return x * sigmoid(1.5957691216f * x * (1 + 0.044715f * x * x)); }
DEV float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
DEV float capped(float x, float cap) { return cap * tanhf(x * (1 / cap)); }
DEV float minus_infinity() { return __uint_as_float(0xff800000); }

struct Add {
  DEV static float neutral() { return 0; }
  DEV static float of(float a, float b) { return a + b; }
};
struct Max {
  DEV static float neutral() { return minus_infinity(); }
  DEV static float of(float a, float b) { return fmaxf(a, b); }
};

// Folds over the lanes whose numbers differ only in the bits from LOW up to, not including, HIGH.
template <class Fold, int LOW = 1, int HIGH = 32> DEV float across_lanes(float value) {
  UNROLL for (int bit = LOW; bit < HIGH; bit *= 2) value = Fold::of(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}

// Whether this block is the last of `blocks` to get here, and so sees what all of them wrote. `counter` is
// left at zero. `finished` lies in shared memory.
DEV bool is_last_to_finish(u32* counter, int blocks, u32& finished) {
  __syncthreads();
  if (!threadIdx.x) {
    __threadfence();
    finished = atomicAdd(counter, 1) + 1;
    __threadfence();
    if (finished == blocks) *counter = 0;
  }
  __syncthreads();
  return finished == blocks;
}

// The shuffle tells the compiler that a whole warp agrees on it.
DEV int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
