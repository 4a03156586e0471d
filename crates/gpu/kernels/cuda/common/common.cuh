// Shared by all kernels: the step's metadata, the layout of f16 activations, and small arithmetic functions.
//
// The kernels also include files that are generated for each launch:
//   launch.h       the constants that the kernel's first lines list, and its parameter struct `Args`
//   row_program.h  the function `row_program`, a sequence of calls into rowwise/row_ops.cuh
//   codebooks.h    the tables of the codebook formats that the launch uses
#pragma once
#include "arch/ptx.cuh"

constexpr int PAGE_TOKENS = 16;
constexpr float LOG2_E = 1.44269504f;
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int const_min(int a, int b) { return a < b ? a : b; }

// ---- The step's metadata. The host writes it before the step, so it can be read before pdl_wait. ----

// One row of the batch, which is one token.
struct RowInfo {
  int token;
  int position;  // negative for a padding row
  int table;     // where its sequence's block table starts in the PageTable
  int span;
  int token_row;  // its index among all the step's tokens, which differs for an output row
};
// The consecutive rows of one sequence.
struct SpanInfo {
  int first_row, rows;  // `rows` is 0 for a padding span
  int position, table;
  int state_from, state_to;  // slots of recurrent state; a negative `state_from` starts from zeros
};
// The block tables of the paged KV cache, for one pool of pages.
struct PageTable {
  const u32* pages;
  alignas(8) int pools;  // The entries of this many pools are interleaved.
  DEV u64 page(int table, int position) const { return pages[table + position / PAGE_TOKENS * pools]; }
};

// Returns once all earlier kernels have finished. With PDL a kernel starts before that, and until this call
// it may only read weights, state and the step's metadata, and must write nothing. The grid's first block
// must call it, or later kernels lose their ordering too. When profiling, that block records the time.
DEV void pdl_wait(u64* timestamp) {
  grid_dependency_sync();
  if (timestamp && !(threadIdx.x | blockIdx.x | blockIdx.y | blockIdx.z)) *timestamp = global_timer_ns();
}

// ---- Operands: f16 activations in the layout that tensor cores read ----
//
// Rows are interleaved in tiles of 2^shift as [tile][column / 64][row][64], and the 16-byte units of a row
// are swizzled. A block's input is then one contiguous range, and a plain copy of it suits wgmma and
// ldmatrix.

// An operand without row scales stores its values divided by this, which extends f16's range to 1e6.
constexpr float OPERAND_SCALE = 16;

// The scale of a row that has its own: the power of two that brings `amax` to between 2^10 and 2^11.
DEV float operand_scale(float amax) {
  return __uint_as_float(__float_as_uint(fmaxf(amax, 0x1p-60f)) & 0x7f800000) * 0x1p-10f;
}

struct Operand {
  u16* values;
  float* scales;  // one for each row, or null
  alignas(8) int shift;

  template <int WIDTH> DEV u16* at(u32 row, u32 column) const {
    const u32 within = row & ((1 << shift) - 1);
    const u32 in_tile = ((column / 64 << shift) + within) * 64 + (column % 64 ^ within % 8 * 8);
    return values + u64(row - within) * WIDTH + in_tile;
  }
  // The distance in elements from a row to the same column `rows` rows later. `rows` must be a multiple of
  // eight, and the first row must be among the first eight of an aligned group that contains both.
  template <int WIDTH> DEV u32 row_offset(u32 rows) const {
    const u32 within = rows & ((1 << shift) - 1);
    return (rows - within) * WIDTH + within * 64;
  }
  DEV float scale(int row) const { return scales ? scales[row] : OPERAND_SCALE; }
};

// Where a kernel stores its result: as f32 `values` if that is not null, or else in the next GEMM's operand.
struct Output {
  Operand operand;
  float* values;

  // Calls body(store), where store(column, first, second) stores two adjacent elements, times `factor`.
  template <int WIDTH, class Body> DEV void store_row(int row, float factor, Body body) const {
    const float operand_factor = factor / OPERAND_SCALE;
    if (values)
      body([&](u32 column, float first, float second) {
        *(float2*)(values + u64(row) * WIDTH + column) = {first * factor, second * factor};
      });
    else
      body([&](u32 column, float first, float second) {
        *(u32*)operand.at<WIDTH>(row, column) = pack_half2(first * operand_factor, second * operand_factor);
      });
  }
};

// Rows of f32 values.
struct F32Rows {
  float* first;
  alignas(8) int stride;
  DEV float* row(int index) const { return first + u64(index) * stride; }
};

#if !RDNA
// acc[16 x 16] += a * b: two mma side by side, one with b0 and b1 and one with b2 and b3. On RDNA it is a
// single instruction.
DEV void mma_16x16(float* acc, const u32* a, u32 b0, u32 b1, u32 b2, u32 b3) {
  mma(acc, a, b0, b1), mma(acc + 4, a, b2, b3);
}
DEV void fence_accumulators(float*, int) {}
#endif

// Keeps computations that depend on `value` inside their loop. AMD's compiler would hoist them all, and run
// out of registers.
DEV u32 no_hoist(u32 value) {
  if (RDNA) fence_register(value);
  return value;
}

// ---- Arithmetic ----

DEV float sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(x * -LOG2_E)); }
DEV float silu(float x) { return x * sigmoid(x); }
DEV float gelu(float x) { return x * sigmoid(1.5957691216f * x * (1 + 0.044715f * x * x)); }
// The polynomial is the graph's NORMAL_LOGIT.
DEV float gelu_erf(float x) {
  const float square = x * x;
  float p = fmaf(fmaf(3.618728e-9f, square, -2.672938e-7f), square, 7.946228e-6f);
  p = fmaf(fmaf(p, square, -1.1055589e-4f), square, -6.590949e-5f);
  return x * sigmoid(x * fmaf(fmaf(p, square, 7.266782e-2f), square, 1.595769f));
}
DEV float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }
DEV float capped(float x, float cap) { return cap * tanhf(x * (1 / cap)); }
DEV float minus_infinity() { return __uint_as_float(0xff800000); }

struct Add {
  DEV static float identity() { return 0; }
  DEV static float apply(float a, float b) { return a + b; }
};
struct Max {
  DEV static float identity() { return minus_infinity(); }
  DEV static float apply(float a, float b) { return fmaxf(a, b); }
};

// Reduces over the lanes whose indices differ only in the bits worth LOW up to, but not including, HIGH.
template <class Op, int LOW = 1, int HIGH = 32> DEV float warp_reduce(float value) {
  UNROLL
  for (int bit = LOW; bit < HIGH; bit *= 2) value = Op::apply(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}

// Whether this block is the last of `blocks` to get here, in which case it sees the writes of all of them.
// `counter` is reset to zero. `finished` must be in shared memory.
DEV bool is_last_block(u32* counter, int blocks, u32& finished) {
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

// The shuffle tells the compiler that the value is uniform across the warp.
DEV int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
