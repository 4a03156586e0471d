// Stands in for ptx.cuh and CUDA's built-ins on AMD's RDNA 3, 3.5 and 4, where a warp is a wave of 32.
// These are single instructions; rdna.cuh builds the rest from them. No header of HIP's is used, as parsing
// those takes longer than most kernels.
#pragma once
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEV __attribute__((device, always_inline)) inline
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define KERNEL(name, blocks_per_sm) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(THREADS + PRODUCER_THREADS, THREADS + PRODUCER_THREADS))) void name(const Args args)
#pragma clang force_cuda_host_device begin

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));

extern "C" __attribute__((const)) unsigned long __ockl_get_num_groups(u32);
struct Index { u32 x, y, z; };
#define threadIdx (Index{__builtin_amdgcn_workitem_id_x(), 0, 0})
#define blockIdx (Index{__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(), __builtin_amdgcn_workgroup_id_z()})
#define gridDim (Index{u32(__ockl_get_num_groups(0)), u32(__ockl_get_num_groups(1)), u32(__ockl_get_num_groups(2))})

extern __attribute__((shared, aligned(1024))) u8 shared_memory[];
using Local = __attribute__((address_space(3))) const u8;
DEV u32 shared_address(const void* pointer) { return (Local*)pointer - (Local*)shared_memory; }
DEV u8* shared_pointer(u32 address) { return shared_memory + address; }

// ---- Arithmetic ----

#define FROM_LIBRARY(name)                                            \
  extern "C" __attribute__((const)) float __ocml_##name##_f32(float); \
  DEV float name##f(float x) { return __ocml_##name##_f32(x); }
FROM_LIBRARY(exp) FROM_LIBRARY(exp2) FROM_LIBRARY(log) FROM_LIBRARY(log2) FROM_LIBRARY(log1p) FROM_LIBRARY(tanh)
FROM_LIBRARY(sqrt) FROM_LIBRARY(rsqrt) FROM_LIBRARY(sin) FROM_LIBRARY(cos)

DEV int min(int a, int b) { return a < b ? a : b; }
DEV int max(int a, int b) { return a > b ? a : b; }
DEV float fabsf(float x) { return __builtin_fabsf(x); }
DEV float rintf(float x) { return __builtin_rintf(x); }
DEV float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
DEV float fminf(float a, float b) { return __builtin_fminf(a, b); }
DEV float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEV float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEV float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEV float __expf(float x) { return fast_exp2(x * 1.44269504f); }
DEV float __fdividef(float a, float b) { return a * fast_reciprocal(b); }
// The hardware takes angles in turns.
DEV float __sinf(float x) { return __builtin_amdgcn_sinf(x * 0.159154943f); }
DEV float __cosf(float x) { return __builtin_amdgcn_cosf(x * 0.159154943f); }
DEV float __fmul_rn(float a, float b) {
#pragma clang fp contract(off)
  return a * b;
}
DEV u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
DEV float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }
DEV int __popc(u32 x) { return __builtin_popcount(x); }
// The instruction has a byte for each pick.
DEV u32 __byte_perm(u32 low, u32 high, u32 picks) {
  const u32 spread = (picks & 0xff) | (picks & 0xff00) << 8;
  return __builtin_amdgcn_perm(high, low, (spread | spread << 4) & 0x07070707);
}
DEV u32 blend(u32 mask, u32 where_set, u32 where_clear) { return (mask & where_set) | (~mask & where_clear); }

// ---- Pairs of f16, each pair in one u32 ----

using Pair = Vector<_Float16, 2>;
DEV Pair as_pair(u32 bits) { return __builtin_bit_cast(Pair, bits); }
DEV u32 bits_of(Pair pair) { return __builtin_bit_cast(u32, pair); }
DEV u32 hmul(u32 a, u32 b) {
#pragma clang fp contract(off)
  return bits_of(as_pair(a) * as_pair(b));
}
DEV u32 hfma(u32 a, u32 b, u32 c) { return bits_of(__builtin_elementwise_fma(as_pair(a), as_pair(b), as_pair(c))); }
// Values past f16's range become its largest. The median alone would also swallow NaN.
DEV _Float16 saturated(float x) { return x == x ? __builtin_amdgcn_fmed3f(x, -65504, 65504) : x; }
DEV u32 halves(float low, float high) { return bits_of(Pair{saturated(low), saturated(high)}); }
DEV float widen(u32 pair, int half = 0) { return as_pair(pair)[half]; }
DEV u32 splat(u32 pair, int half) { return bits_of(half ? as_pair(pair).yy : as_pair(pair).xx); }
// sum + a.low * b.low + a.high * b.high
DEV float dot2(u32 a, u32 b, float sum) { return __builtin_amdgcn_fdot2(as_pair(a), as_pair(b), sum, false); }

// ---- Matrix cores: d[16 x 16] += a[16 x 16] * b[16 x 16] ----

DEV void wmma(float* d, const u32* a, const u32* b) {
  Vector<float, 8> sums = {d[0], d[1], d[2], d[3], d[4], d[5], d[6], d[7]};
#if RDNA == 3
  auto whole = [](const u32* w) { return __builtin_bit_cast(Vector<_Float16, 16>, (Vector<u32, 8>{w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]})); };
  sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(whole(a), whole(b), sums);
#else
  auto whole = [](const u32* w) { return __builtin_bit_cast(Vector<_Float16, 8>, (Vector<u32, 4>{w[0], w[1], w[2], w[3]})); };
  sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(whole(a), whole(b), sums);
#endif
  UNROLL for (int i = 0; i < 8; i++) d[i] = sums[i];
}

// Keep the compiler from moving the computation of a register, or of a tile's sums, across this point.
template <class T> DEV void pin(T& value) { asm volatile("" : "+v"(value)); }
DEV void pin_tile(float* d) {
  Vector<float, 8> sums = {d[0], d[1], d[2], d[3], d[4], d[5], d[6], d[7]};
  pin(sums);
  UNROLL for (int i = 0; i < 8; i++) d[i] = sums[i];
}

// ---- Between lanes. Fixed patterns stay in the vector unit (DPP); others pass through the crossbar of shared memory. ----

template <int PATTERN> DEV int dpp(int bits) { return __builtin_amdgcn_update_dpp(0, bits, PATTERN, 0xf, 0xf, true); }
DEV int from_lane(int bits, u32 lane, u32 width) {
  if (__builtin_constant_p(lane) && width == 32) return __builtin_amdgcn_readlane(bits, lane % 32);
  if (__builtin_constant_p(lane) && width == 4)
    return lane % 4 == 0 ? dpp<0x00>(bits) : lane % 4 == 1 ? dpp<0x55>(bits) : lane % 4 == 2 ? dpp<0xaa>(bits) : dpp<0xff>(bits);
  return __builtin_amdgcn_ds_bpermute(4 * (threadIdx.x % 32 / width * width + lane % width), bits);
}
// All lanes give the same mask.
DEV int from_partner(int bits, int mask) {
  constexpr int ROW_XMASK = 0x160;
  switch (mask) {
    case 1: return dpp<ROW_XMASK + 1>(bits);
    case 2: return dpp<ROW_XMASK + 2>(bits);
    case 4: return dpp<ROW_XMASK + 4>(bits);
    case 8: return dpp<ROW_XMASK + 8>(bits);
    case 16: return __builtin_amdgcn_permlanex16(bits, bits, 0x76543210, 0xfedcba98, false, true);
    default: return from_lane(bits, threadIdx.x ^ mask, 32);
  }
}
template <class T> DEV T __shfl_sync(u32, T value, int lane, int width = 32) {
  return __builtin_bit_cast(T, from_lane(__builtin_bit_cast(int, value), lane, width));
}
DEV bool __shfl_sync(u32, bool value, int lane) { return from_lane(value, lane, 32); }
template <class T> DEV T __shfl_xor_sync(u32, T value, int mask) { return __builtin_bit_cast(T, from_partner(__builtin_bit_cast(int, value), mask)); }
DEV u32 __ballot_sync(u32, bool vote) { return __builtin_amdgcn_ballot_w32(vote); }
DEV u32 __reduce_max_sync(u32, u32 value) {
  UNROLL for (int bit = 1; bit < 32; bit *= 2) value = __builtin_elementwise_max(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}

// ---- Order ----

DEV void __syncwarp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
DEV void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
DEV void __threadfence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
// Waits for the warp's accesses to shared memory. A workgroup's fence would also wait for the weights in flight.
DEV void finish_shared() {
#if RDNA == 3
  asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
#else
  asm volatile("s_wait_dscnt 0" ::: "memory");
#endif
}
// For a word in shared memory that another warp changes.
DEV void pause_while(const u32* word, u32 value) {
  while (__builtin_amdgcn_readfirstlane(__atomic_load_n(word, __ATOMIC_RELAXED)) == value) __builtin_amdgcn_s_sleep(1);
  finish_shared();
}

// ---- Global memory. Acquiring empties the caches that are not coherent, so plain accesses do for the rest. ----

template <class T> DEV T __ldcg(const T* from) { return *from; }
DEV float4 load_once(const float4* from) { return *from; }
template <class T> DEV void __stcg(T* to, T value) { *to = value; }
template <class T> DEV T atomicAdd(T* to, int amount) { return __hip_atomic_fetch_add(to, amount, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); }
DEV void raise_flag(u32* flag) { __hip_atomic_store(flag, 1, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT); }
DEV bool is_raised(const u32* flag) { return __hip_atomic_load(flag, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT); }
DEV u64 nanoseconds() {
  constexpr int GET_REALTIME = 0x83;  // a clock of 100 MHz
  return 10 * __builtin_amdgcn_s_sendmsg_rtnl(GET_REALTIME);
}

// It is over when it returns. With no branch in it, the loads of several can be in flight together.
DEV void copy16(u32 to, const void* from, bool wanted = true) {
  static constexpr uint4 ZEROS{};
  *(uint4*)shared_pointer(to) = *(wanted ? (const uint4*)from : &ZEROS);
}

// ---- What RDNA lacks, and no result depends on ----

DEV void prefetch(const void*) {}
DEV void prefetch_bulk(const void*, u32) {}
DEV void await_own_copies() {}
DEV void publish_shared() {}
DEV void launch_next() {}
DEV void await_previous_grid() {}

#include "arch/rdna.cuh"
