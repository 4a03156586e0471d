// Every instruction that plain CUDA C++ cannot spell. No other file holds PTX, so replacing this one by
// amdgcn.cuh runs the kernels on AMD's GPUs, and by emulation.h on the host. HAS_TMA, HAS_PDL and HAS_WGMMA pick the asynchronous forms.
#pragma once
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEV __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")
#define KERNEL(name, blocks_per_sm) \
  extern "C" __global__ void __launch_bounds__(THREADS + PRODUCER_THREADS, blocks_per_sm) name(const __grid_constant__ Args args)

extern __shared__ __align__(1024) u8 shared_memory[];
DEV u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
DEV u8* shared_pointer(u32 address) { return (u8*)__cvta_shared_to_generic(address); }

// A barrier for the block's THREADS, which its HELPERS stay out of.
DEV void meet() { PTX("bar.sync 1,%0;", "n"(THREADS)); }

// ---- Pairs of f16, each pair in one u32 ----

DEV u32 hmul(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0,%0,%1;" : "+r"(a) : "r"(b));
  return a;
}
DEV u32 hfma(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0,%0,%1,%2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
// Values past f16's range become its largest.
DEV u32 halves(float low, float high) {
  u32 pair;
  asm("cvt.rn.satfinite.f16x2.f32 %0,%1,%2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEV float widen(u32 pair, int half = 0) {
  float value;
  asm("cvt.f32.f16 %0,%1;" : "=f"(value) : "h"(u16(pair >> 16 * half)));
  return value;
}
// One half in both places. It is free, as it becomes an operand selector.
DEV u32 splat(u32 pair, int half) {
  if (half) asm("{.reg .b16 l,h; mov.b32 {l,h},%0; mov.b32 %0,{h,h};}" : "+r"(pair));
  else asm("{.reg .b16 l,h; mov.b32 {l,h},%0; mov.b32 %0,{l,l};}" : "+r"(pair));
  return pair;
}
DEV u32 blend(u32 mask, u32 where_set, u32 where_clear) {
  asm("lop3.b32 %0,%0,%1,%2,0xca;" : "+r"(mask) : "r"(where_set), "r"(where_clear));
  return mask;
}
DEV float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0,%0;" : "+f"(x));
  return x;
}
DEV float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0,%0;" : "+f"(x));
  return x;
}

// ---- Tensor cores, a warp at a time ----

// sums[16 x 8] += a[16 x 16] * b[16 x 8]
DEV void mma(float* sums, const u32* a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
// Four 8 x 8 matrices. Lane l gives the address of row l % 8 of matrix l / 8.
DEV void load_matrices(u32* to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3},[%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}
DEV void load_matrices_transposed(u32* to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3},[%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}
DEV u32 transposed(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0,%0;" : "+r"(matrix));
  return matrix;
}

// ---- Global memory ----

// Leaves the caches to what is read again.
DEV float4 load_once(const float4* from) {
  float4 quad;
  asm volatile("ld.global.L1::no_allocate.v4.f32 {%0,%1,%2,%3},[%4];" : "=f"(quad.x), "=f"(quad.y), "=f"(quad.z), "=f"(quad.w) : "l"(from));
  return quad;
}
DEV void prefetch(const void* line) { PTX("prefetch.global.L2 [%0];", "l"(line)); }
DEV void raise_flag(u32* flag) { PTX("st.release.gpu.u32 [%0],1;", "l"(flag)); }
DEV bool is_raised(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.gpu.u32 %0,[%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}
DEV u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0,%%globaltimer;" : "=l"(now));
  return now;
}

// Starts to copy 16 bytes into shared memory, or to zero them.
DEV void copy16(u32 to, const void* from, bool wanted = true) {
  PTX("cp.async.cg.shared.global [%0],[%1],16,%2;", "r"(to), "l"(from), "r"(wanted ? 16 : 0));
}
DEV void await_own_copies() { PTX("cp.async.wait_all;"); }
DEV void arrive_after_own_copies(u32 barrier) { PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", "r"(barrier)); }

// ---- Barriers in shared memory, and a warp's bulk copies, which complete on them ----

// Lets bulk copies and warpgroup products see what plain instructions wrote to shared memory.
DEV void publish_shared() {
#if HAS_TMA || HAS_WGMMA
  PTX("fence.proxy.async.shared::cta;");
#endif
}
DEV void init_barrier(u32 barrier, u32 arrivals) {
  PTX("mbarrier.init.shared.b64 [%0],%1;", "r"(barrier), "r"(arrivals));
  publish_shared();
}
DEV void arrive(u32 barrier) { PTX("{.reg .b64 state; mbarrier.arrive.shared.b64 state,[%0];}", "r"(barrier)); }
DEV bool has_passed(u32 barrier, u32 parity) {
  u32 has;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p,[%1],%2; selp.u32 %0,1,0,p;}" : "=r"(has) : "r"(barrier), "r"(parity) : "memory");
  return has;
}

#if HAS_TMA
DEV void await(u32 barrier, u32 parity) {
  PTX("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done,[%0],%1; @!done bra again;}", "r"(barrier), "r"(parity));
}
DEV bool elected() {
  u32 is;
  asm volatile("{.reg .pred p; elect.sync _|p,0xffffffff; selp.u32 %0,1,0,p;}" : "=r"(is));
  return is;
}
constexpr u32 COPY_ARRIVALS = 1;
// Copies PIECES runs of `bytes`, from `source(piece)`, end to end. What is read ONCE leaves L2 first.
template <int PIECES, bool ONCE, class Source> DEV void copy_bulk(u32 to, u32 bytes, u32 barrier, Source source) {
  if (!elected()) return;
  u64 policy;
  if (ONCE) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  PTX("mbarrier.arrive.expect_tx.shared.b64 _,[%0],%1;", "r"(barrier), "r"(PIECES * bytes));
  UNROLL for (int piece = 0; piece < PIECES; piece++)
    PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0],[%1],%2,[%3],%4;",
        "r"(to + piece * bytes), "l"(source(piece)), "r"(bytes), "r"(barrier), "l"(policy));
}
DEV void prefetch_bulk(const void* from, u32 bytes) {
  if (elected()) PTX("cp.async.bulk.prefetch.L2.global [%0],%1;", "l"(from), "r"(bytes));
}
#else
DEV void await(u32 barrier, u32 parity) {
  while (!has_passed(barrier, parity)) {}
}
constexpr u32 COPY_ARRIVALS = 32;
template <int PIECES, bool ONCE, class Source> DEV void copy_bulk(u32 to, u32 bytes, u32 barrier, Source source) {
  ROLLED for (int piece = 0; piece < PIECES; piece++)
    for (u32 at = threadIdx.x % 32 * 16; at < bytes; at += 512) copy16(to + piece * bytes + at, source(piece) + at);
  arrive_after_own_copies(barrier);
}
DEV void prefetch_bulk(const void* from, u32 bytes) {
  for (u32 at = threadIdx.x % 32 * 128; at < bytes; at += 32 * 128) prefetch((const u8*)from + at);
}
#endif

// ---- Programmatic dependent launch. Without it, kernels simply run one after the other. ----

DEV void launch_next() {
#if HAS_PDL
  PTX("griddepcontrol.launch_dependents;");
#endif
}
DEV void await_previous_grid() {
#if HAS_PDL
  PTX("griddepcontrol.wait;");
#endif
}

// ---- Tensor cores, a warpgroup at a time ----

// Keeps the compiler from moving a register's computation across this point.
DEV void pin(u32& value) { asm volatile("" : "+r"(value)); }
DEV void pin(float& value) { asm volatile("" : "+f"(value)); }

#if HAS_WGMMA
template <int REGISTERS> DEV void keep_registers() { PTX("setmaxnreg.dec.sync.aligned.u32 %0;", "n"(REGISTERS)); }
template <int REGISTERS> DEV void claim_registers() { PTX("setmaxnreg.inc.sync.aligned.u32 %0;", "n"(REGISTERS)); }
DEV void wgmma_begin() { PTX("wgmma.fence.sync.aligned;"); }
DEV void wgmma_commit() { PTX("wgmma.commit_group.sync.aligned;"); }
template <int IN_FLIGHT> DEV void wgmma_await() { PTX("wgmma.wait_group.sync.aligned %0;", "n"(IN_FLIGHT)); }

// In shared memory an operand is rows of 128 swizzled bytes. It is named by the address at which the
// wanted part would start without the swizzle.
DEV u64 descriptor(u32 address16, u32 panel_bytes = 0) { return 1ull << 62 | 64ull << 32 | (panel_bytes / 16 << 16) + address16; }
// Addresses are given in sixteens of bytes.
//   wgmma                 sums[64 x N] += a[64 x 16] * b, where b has N rows
//   wgmma<PANEL_BYTES>    the same where b has 16 rows, and each further 64 of its N columns lie a panel on
//   wgmma_shared          sums = a * b, plus the old sums if `adds`, where a has 64 rows and b has N
#define TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define FIRST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FIRST_30 FIRST_8 ",%8,%9" TEN(1) TEN(2)
#define FIRST_60 FIRST_30 TEN(3) TEN(4) TEN(5)
#define FIRST_120 FIRST_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define PRODUCT(N, outputs) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" outputs "},"
#define WGMMA(N, outputs, i0, i1, i2, i3, i4, i5, ...)                                                       \
  template <int PANEL_BYTES = 0> DEV void wgmma(float (&sums)[N / 2], const u32* a, u32 b16) {               \
    asm volatile(PRODUCT(N, outputs) "{%" #i0 ",%" #i1 ",%" #i2 ",%" #i3 "},%" #i4 ",1,1,1,%" #i5 ";"        \
                 : __VA_ARGS__                                                                               \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(b16, PANEL_BYTES)),            \
                   "n"(int(PANEL_BYTES > 0)));                                                               \
  }                                                                                                          \
  DEV void wgmma_shared(float (&sums)[N / 2], u32 a16, u32 b16, bool adds) {                                 \
    asm volatile("{.reg .pred adds; setp.ne.u32 adds,%" #i2 ",0;"                                            \
                 PRODUCT(N, outputs) "%" #i0 ",%" #i1 ",adds,1,1,0,0;}"                                      \
                 : __VA_ARGS__                                                                               \
                 : "l"(descriptor(a16)), "l"(descriptor(b16)), "r"(u32(adds)));                              \
  }
WGMMA(8, "%0,%1,%2,%3", 4, 5, 6, 7, 8, 9, SUMS_4(0))
WGMMA(16, FIRST_8, 8, 9, 10, 11, 12, 13, SUMS_4(0), SUMS_4(4))
WGMMA(32, FIRST_8 ",%8,%9,%10,%11,%12,%13,%14,%15", 16, 17, 18, 19, 20, 21, SUMS_16(0))
WGMMA(64, FIRST_30 ",%30,%31", 32, 33, 34, 35, 36, 37, SUMS_16(0), SUMS_16(16))
WGMMA(128, FIRST_60 ",%60,%61,%62,%63", 64, 65, 66, 67, 68, 69, SUMS_64(0))
WGMMA(256, FIRST_120 ",%120,%121,%122,%123,%124,%125,%126,%127", 128, 129, 130, 131, 132, 133, SUMS_64(0), SUMS_64(64))
#endif
