// Replaces ptx.cuh and CUDA's built-ins on AMD's RDNA 3, 3.5 and 4, where a warp is a wave32 and shared
// memory is LDS. This file wraps single instructions; rdna.cuh builds the larger primitives from them. It
// includes no HIP header, because parsing those takes longer than compiling most kernels.
#pragma once
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEV __attribute__((device, always_inline)) inline
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define KERNEL ENTRY_POINT  // except in the phases of batch.cu
#define ENTRY_POINT(name, blocks_per_sm)                                                                 \
  extern "C" __attribute__((                                                                             \
      global, amdgpu_flat_work_group_size(THREADS + PRODUCER_THREADS, THREADS + PRODUCER_THREADS))) void \
  name(const Args args)
#pragma clang force_cuda_host_device begin

#include "common/vectors.cuh"

template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));

extern "C" __attribute__((const)) unsigned long __ockl_get_num_groups(u32);
struct Index {
  u32 x, y, z;
};
#define threadIdx (Index{__builtin_amdgcn_workitem_id_x(), 0, 0})
#define blockIdx                                                               \
  (Index{__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y(), \
         __builtin_amdgcn_workgroup_id_z()})
#define gridDim \
  (Index{u32(__ockl_get_num_groups(0)), u32(__ockl_get_num_groups(1)), u32(__ockl_get_num_groups(2))})

extern __attribute__((shared, aligned(1024))) u8 shared_memory[];
using LdsByte = __attribute__((address_space(3))) const u8;
DEV u32 shared_address(const void* pointer) { return (LdsByte*)pointer - (LdsByte*)shared_memory; }
DEV u8* shared_pointer(u32 address) { return shared_memory + address; }

// ---- Arithmetic ----

#define OCML_FUNCTION(name)                                           \
  extern "C" __attribute__((const)) float __ocml_##name##_f32(float); \
  DEV float name##f(float x) { return __ocml_##name##_f32(x); }
OCML_FUNCTION(exp)
OCML_FUNCTION(exp2)
OCML_FUNCTION(log)
OCML_FUNCTION(log2)
OCML_FUNCTION(log1p)
OCML_FUNCTION(tanh)
OCML_FUNCTION(sqrt)
OCML_FUNCTION(rsqrt)
OCML_FUNCTION(sin)
OCML_FUNCTION(cos)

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
// The hardware's sine and cosine take angles in units of 2 pi.
DEV float __sinf(float x) { return __builtin_amdgcn_sinf(x * 0.159154943f); }
DEV float __cosf(float x) { return __builtin_amdgcn_cosf(x * 0.159154943f); }
DEV float __fmul_rn(float a, float b) {
#pragma clang fp contract(off)
  return a * b;
}
DEV u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
DEV float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }
DEV int __popc(u32 x) { return __builtin_popcount(x); }
// CUDA's selector has a nibble for each result byte, and v_perm_b32's has a byte.
DEV u32 __byte_perm(u32 low, u32 high, u32 selector) {
  const u32 spread = (selector & 0xff) | (selector & 0xff00) << 8;
  return __builtin_amdgcn_perm(high, low, (spread | spread << 4) & 0x07070707);
}
DEV u32 bit_select(u32 mask, u32 where_set, u32 where_clear) {
  return (mask & where_set) | (~mask & where_clear);
}

// ---- Packed f16 pairs (half2), each in one u32 ----

using Half2 = Vector<_Float16, 2>;
DEV Half2 as_half2(u32 bits) { return __builtin_bit_cast(Half2, bits); }
DEV u32 bits_of(Half2 pair) { return __builtin_bit_cast(u32, pair); }
DEV u32 hmul2(u32 a, u32 b) {
#pragma clang fp contract(off)
  return bits_of(as_half2(a) * as_half2(b));
}
DEV u32 hfma2(u32 a, u32 b, u32 c) {
  return bits_of(__builtin_elementwise_fma(as_half2(a), as_half2(b), as_half2(c)));
}
// Clamps to f16's finite range. The comparison preserves NaN, which fmed3 alone would turn into a number.
DEV _Float16 saturated(float x) { return x == x ? __builtin_amdgcn_fmed3f(x, -65504, 65504) : x; }
DEV u32 pack_half2(float low, float high) { return bits_of(Half2{saturated(low), saturated(high)}); }
DEV float half_to_float(u32 pair, int half = 0) { return as_half2(pair)[half]; }
DEV u32 splat(u32 pair, int half) { return bits_of(half ? as_half2(pair).yy : as_half2(pair).xx); }
// sum + a.low * b.low + a.high * b.high
DEV float dot2(u32 a, u32 b, float sum) {
  return __builtin_amdgcn_fdot2(as_half2(a), as_half2(b), sum, false);
}

// ---- WMMA: d[16 x 16] += a[16 x 16] * b[16 x 16] ----

DEV void wmma(float* d, const u32* a, const u32* b) {
  Vector<float, 8> acc = {d[0], d[1], d[2], d[3], d[4], d[5], d[6], d[7]};
#if RDNA == 3
  auto as_vector = [](const u32* w) {
    return __builtin_bit_cast(Vector<_Float16, 16>,
                              (Vector<u32, 8>{w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]}));
  };
  acc = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as_vector(a), as_vector(b), acc);
#else
  auto as_vector = [](const u32* w) {
    return __builtin_bit_cast(Vector<_Float16, 8>, (Vector<u32, 4>{w[0], w[1], w[2], w[3]}));
  };
  acc = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(as_vector(a), as_vector(b), acc);
#endif
  UNROLL
  for (int i = 0; i < 8; i++) d[i] = acc[i];
}

// Compiler fences: the computation of a register, or of an accumulator tile, cannot move across them.
template <class T> DEV void fence_register(T& value) { asm volatile("" : "+v"(value)); }
DEV void fence_tile(float* d) {
  Vector<float, 8> acc = {d[0], d[1], d[2], d[3], d[4], d[5], d[6], d[7]};
  fence_register(acc);
  UNROLL
  for (int i = 0; i < 8; i++) d[i] = acc[i];
}

// ---- Shuffles. Fixed patterns use DPP in the vector unit; the others go through the LDS crossbar. ----

template <int PATTERN> DEV int dpp(int bits) {
  return __builtin_amdgcn_update_dpp(0, bits, PATTERN, 0xf, 0xf, true);
}
DEV int shuffle_from(int bits, u32 lane, u32 width) {
  if (__builtin_constant_p(lane) && width == 32) return __builtin_amdgcn_readlane(bits, lane % 32);
  if (__builtin_constant_p(lane) && width == 4)
    return lane % 4 == 0   ? dpp<0x00>(bits)
           : lane % 4 == 1 ? dpp<0x55>(bits)
           : lane % 4 == 2 ? dpp<0xaa>(bits)
                           : dpp<0xff>(bits);
  return __builtin_amdgcn_ds_bpermute(4 * (threadIdx.x % 32 / width * width + lane % width), bits);
}
// All lanes must pass the same mask.
DEV int shuffle_xor(int bits, int mask) {
  constexpr int ROW_XMASK = 0x160;
  switch (mask) {
    case 1: return dpp<ROW_XMASK + 1>(bits);
    case 2: return dpp<ROW_XMASK + 2>(bits);
    case 4: return dpp<ROW_XMASK + 4>(bits);
    case 8: return dpp<ROW_XMASK + 8>(bits);
    case 16: return __builtin_amdgcn_permlanex16(bits, bits, 0x76543210, 0xfedcba98, false, true);
    default: return shuffle_from(bits, threadIdx.x ^ mask, 32);
  }
}
template <class T> DEV T __shfl_sync(u32, T value, int lane, int width = 32) {
  return __builtin_bit_cast(T, shuffle_from(__builtin_bit_cast(int, value), lane, width));
}
DEV bool __shfl_sync(u32, bool value, int lane) { return shuffle_from(value, lane, 32); }
template <class T> DEV T __shfl_xor_sync(u32, T value, int mask) {
  return __builtin_bit_cast(T, shuffle_xor(__builtin_bit_cast(int, value), mask));
}
DEV u32 __ballot_sync(u32, bool vote) { return __builtin_amdgcn_ballot_w32(vote); }
DEV u32 __reduce_max_sync(u32, u32 value) {
  UNROLL
  for (int bit = 1; bit < 32; bit *= 2)
    value = __builtin_elementwise_max(value, __shfl_xor_sync(~0u, value, bit));
  return value;
}

// ---- Synchronization ----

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
// Waits for the warp's LDS accesses only. A workgroup fence would also wait for the weight loads in flight.
DEV void wait_lds() {
#if RDNA == 3
  asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory");
#else
  asm volatile("s_wait_dscnt 0" ::: "memory");
#endif
}
// Spins until another warp changes a word in shared memory.
DEV void spin_while(const u32* word, u32 value) {
  while (__builtin_amdgcn_readfirstlane(__atomic_load_n(word, __ATOMIC_RELAXED)) == value)
    __builtin_amdgcn_s_sleep(1);
  wait_lds();
}

// ---- Global memory. An acquire invalidates the non-coherent caches, so other accesses can be plain. ----

template <class T> DEV T __ldcg(const T* from) { return *from; }
DEV float4 load_streaming(const float4* from) { return *from; }
template <class T> DEV void __stcg(T* to, T value) { *to = value; }
template <class T, class Amount> DEV T atomicAdd(T* to, Amount amount) {
  return __hip_atomic_fetch_add(to, T(amount), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
DEV void set_flag(u32* flag) { __hip_atomic_store(flag, 1, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_AGENT); }
DEV bool is_flag_set(const u32* flag) {
  return __hip_atomic_load(flag, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT);
}
DEV u64 global_timer_ns() {
  constexpr int GET_REALTIME = 0x83;  // a 100 MHz clock
  return 10 * __builtin_amdgcn_s_sendmsg_rtnl(GET_REALTIME);
}

// RDNA has no asynchronous copy, so this one is synchronous. It is branch-free, so that the loads of several
// calls can be in flight together.
DEV void cp_async_16(u32 to, const void* from, bool valid = true) {
  static constexpr uint4 ZEROS{};
  *(uint4*)shared_pointer(to) = *(valid ? (const uint4*)from : &ZEROS);
}

// ---- No-ops: RDNA lacks these, and no result depends on them ----

DEV void prefetch_l2(const void*) {}
DEV void prefetch_bulk(const void*, u32, bool = true) {}
DEV void cp_async_commit() {}
template <int PENDING> DEV void cp_async_wait() {}
DEV void cp_async_wait_all() {}
DEV void fence_proxy_async() {}
DEV void pdl_launch_dependents() {}
DEV void grid_dependency_sync() {}

#include "arch/rdna.cuh"
