// Emulates on the host the part of amdgcn.cuh that has no NVIDIA counterpart.
//
// V_WMMA_F32_16X16X16_F16 in wave32 is written from AMD's documents alone, independently of rdna.cuh:
//   RDNA 3, 3.5  "RDNA3 Instruction Set Architecture", 7.9, which wants A and B of lanes 0-15 replicated in
//                lanes 16-31, and the registers and lanes that AMD's Matrix Instruction Calculator gives for
//                RDNA3
//   RDNA 4       "RDNA4 Instruction Set Architecture", 7.12.2, "Matrix Element Storage in VGPRs"
#pragma once

namespace isa {

struct Location {
  int lane, vgpr, half;
};
#if RDNA == 3
constexpr int INPUT_VGPRS = 8;
// Where A[line][k] and B[k][line] are stored.
constexpr Location input_location(int line, int k) { return {line, k / 2, k % 2}; }
// Where C[row][column] and D[row][column] are stored.
constexpr Location result_location(int row, int column) { return {16 * row % 32 + column, row / 2}; }
#else
constexpr int INPUT_VGPRS = 4;
constexpr Location input_location(int line, int k) {
  return {(k >> 2 & 1) << 4 | line, (k >> 3) << 1 | (k >> 1 & 1), k & 1};
}
constexpr Location result_location(int row, int column) { return {(row >> 3) << 4 | column, row & 7}; }
#endif

struct Registers {
  u32 a[INPUT_VGPRS], b[INPUT_VGPRS];
  float* d;
};

__attribute__((noinline)) inline void execute_wmma(const Registers* lanes) {
  for (int lane = 0; lane < 16 && RDNA == 3; lane++)
    if (__builtin_memcmp(lanes + lane, lanes + lane + 16, 8 * INPUT_VGPRS))
      fibers::fail("the halves of a wave give WMMA different fragments");
  float a[16][16], b[16][16];
  for (int i = 0; i < 256; i++) {
    const Location at = input_location(i / 16, i % 16);
    a[i / 16][i % 16] = half_to_float(lanes[at.lane].a[at.vgpr], at.half);
    b[i % 16][i / 16] = half_to_float(lanes[at.lane].b[at.vgpr], at.half);
  }
  for (int i = 0; i < 256; i++) {
    const Location at = result_location(i / 16, i % 16);
    float sum = lanes[at.lane].d[at.vgpr];
    for (int k = 0; k < 16; k++) sum += a[i / 16][k] * b[k][i % 16];
    lanes[at.lane].d[at.vgpr] = sum;
  }
}

}  // namespace isa

__attribute__((noinline)) inline void wmma(float* d, const u32* a, const u32* b) {
  isa::Registers own;
  __builtin_memcpy(own.a, a, sizeof own.a), __builtin_memcpy(own.b, b, sizeof own.b), own.d = d;
  const isa::Registers* lanes = fibers::exchange(own);
  if (threadIdx.x % 32 == 0) isa::execute_wmma(lanes);
  __syncwarp();
}

inline float dot2(u32 a, u32 b, float sum) {
  return sum + half_to_float(a) * half_to_float(b) + half_to_float(a, 1) * half_to_float(b, 1);
}
inline void fence_tile(float*) {}
inline void wait_lds() {}
inline void spin_while(const u32* word, u32 value) { fibers::wait_while(word, value); }

#include "arch/rdna.cuh"
