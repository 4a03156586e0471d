// out[m, n] = the sum over k of a[m, k] * b[n, k], for every entry of a batch. A block has one tile of one entry.
//
// DEPTH times TILE_K terms travel into registers while the block works on the present ones. Each side
// becomes f16 under a power of two that follows its largest value so far, which has TF32's precision and f32's range.
#include "train/out_prod_inputs.cuh"
#include "launch.h"

constexpr int WARPS = THREADS / 32, WARPS_K = WARPS / (WARPS_M * WARPS_N), WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N;
constexpr int SUMS = WARP_M * WARP_N / 32;
// In bytes. Sixteen more than needed put a matrix's rows into different banks.
constexpr int A_PITCH = 2 * TILE_M + 16, B_PITCH = 2 * TILE_N + 16;
constexpr int A_AT = 8 * 32, B_AT = A_AT + TILE_K * A_PITCH, BUFFER_BYTES = TILE_K * (A_PITCH + B_PITCH);
static_assert(8 * BUFFERS * WARPS <= A_AT && A_AT + BUFFERS * BUFFER_BYTES <= SHARED_BYTES && (WARPS_K == 1 || 4 * WARPS_K * TILE_M * TILE_N <= SHARED_BYTES));

// As bits, which order as magnitudes do. A warp agrees on it.
template <class Source> DEV u32 largest_of(const Source& source, const typename Source::Held& held) {
  float top = 0x1p-100f;
  source.each(held, [&](int, int, auto... values) { ((top = fmaxf(top, fabsf(values))), ...); });
  return __reduce_max_sync(~0u, __float_as_uint(top));
}

// Raises a side's power of two to the largest that any lane has, and returns what brings its values into f16.
DEV float follow(u32& top, u32 largest, float (&sums)[SUMS]) {
  const u32 found = __reduce_max_sync(~0u, largest) & 0x7f800000;
  if (found > top) {
    const float fade = __uint_as_float(top) * fast_reciprocal(__uint_as_float(found));
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] *= fade;
    top = found;
  }
  return 0x1p14f * fast_reciprocal(__uint_as_float(top));
}

struct Stager {
  u8* tile;
  int pitch;
  float factor;
  DEV void operator()(int k, int column, float x, float y) const { *(u32*)(tile + k * pitch + 2 * column) = halves(x * factor, y * factor); }
  DEV void operator()(int k, int column, float x, float y, float z, float w) const {
    *(uint2*)(tile + k * pitch + 2 * column) = {halves(x * factor, y * factor), halves(z * factor, w * factor)};
  }
};

DEV void multiply(float* sums, u32 base, int m, int n, int first_k, int terms, int lane) {
  UNROLL for (int k = 0; k < TILE_K; k += 16 * WARPS_K) {
    if (first_k + k >= terms) break;
    u32 rows[WARP_N / 16][4], columns[4];
    UNROLL for (int i = 0; i < WARP_N / 16; i++)
      load_matrices_transposed(rows[i], base + B_AT + (first_k + k + lane / 16 * 8 + lane % 8) * B_PITCH + 2 * (n + 16 * i + lane / 8 % 2 * 8));
    UNROLL for (int j = 0; j < WARP_M / 16; j++) {
      load_matrices_transposed(columns, base + A_AT + (first_k + k + lane % 16) * A_PITCH + 2 * (m + 16 * j + lane / 16 * 8));
      UNROLL for (int i = 0; i < WARP_N / 16; i++) mma16(sums + i * (WARP_M / 2) + 8 * j, rows[i], columns[0], columns[1], columns[2], columns[3]);
    }
  }
}

// Where a lane's sums go, from the first of them.
struct Corner {
  float* first;
  int pitch, ms, ns;

  DEV Corner(const Args& args, u32 entry, int m, int n) : pitch(N_FIRST ? args.b.width : args.a.width), ms(args.a.width - m), ns(args.b.width - n) {
    first = args.out + u64(entry) * args.a.width * args.b.width + offset(m, n);
  }
  DEV u64 offset(int m, int n) const { return N_FIRST ? u64(m) * pitch + n : u64(n) * pitch + m; }
  DEV static int m_of(int i) { return i % (WARP_M / 2) / 4 * 8 + i % 2; }
  DEV static int n_of(int i) { return i / (WARP_M / 2) * 16 + i / 2 % 2 * 8; }
  DEV bool has(int i) const { return m_of(i) < ms && n_of(i) < ns; }
  DEV float* at(int i) const { return first + offset(m_of(i), n_of(i)); }
};

KERNEL(out_prod, 1) {
  launch_next();
  const int lane = threadIdx.x % 32, warp = warp_index(), warp_k = warp / (WARPS_M * WARPS_N);
  const u32 tiles_m = ceil_div(args.a.width, TILE_M), tiles_n = ceil_div(args.b.width, TILE_N), entry = blockIdx.x / (tiles_m * tiles_n);
  const int first_m = blockIdx.x % tiles_m * TILE_M, first_n = blockIdx.x / tiles_m % tiles_n * TILE_N;
  const int warp_m = warp % WARPS_M * WARP_M, warp_n = warp / WARPS_M % WARPS_N * WARP_N;
  const int terms = args.live_k ? *args.live_k : args.k;
  const A a(args.a, entry % args.inner_batch, entry / args.inner_batch, first_m, terms);
  const B b(args.b, entry % args.inner_batch, entry / args.inner_batch, first_n, terms);
  const Corner out(args, entry, first_m + warp_m + lane % 4 * 2, first_n + warp_n + lane / 4);
  // Never so. But without a branch on the addresses, the compiler works them out after the wait.
  if (!a.first || !b.first || !out.first) return;
  pdl_wait(args.timestamp);
  A::Held held_a[DEPTH];
  B::Held held_b[DEPTH];
  UNROLL for (int turn = 0; turn < DEPTH; turn++) a.fetch(held_a[turn], turn * TILE_K), b.fetch(held_b[turn], turn * TILE_K);

  float sums[SUMS] = {};
  u32 tops[2] = {};  // Each side's power of two.
  uint2* warp_tops = (uint2*)shared_memory;
  auto announce = [&](int turn, int buffer) {
    const uint2 own = {largest_of(a, held_a[turn]), largest_of(b, held_b[turn])};
    if (!lane) warp_tops[buffer * WARPS + warp] = own;
  };
  announce(0, 0);
  __syncthreads();
  // With two buffers, some warps stage the next terms while others still multiply.
  ROLLED for (int first = 0, buffer = 0; first < terms; first += DEPTH * TILE_K)
    UNROLL for (int turn = 0; turn < DEPTH; turn++, buffer ^= BUFFERS - 1) {
      const int k = first + turn * TILE_K, staged = buffer * BUFFER_BYTES;
      if (k >= terms) break;
      const uint2 other = warp_tops[buffer * WARPS + lane % WARPS];
      a.each(held_a[turn], Stager{shared_memory + staged + A_AT, A_PITCH, follow(tops[0], other.x, sums)});
      b.each(held_b[turn], Stager{shared_memory + staged + B_AT, B_PITCH, follow(tops[1], other.y, sums)});
      if (DEPTH > 1 || k + TILE_K < terms) a.fetch(held_a[turn], k + DEPTH * TILE_K), b.fetch(held_b[turn], k + DEPTH * TILE_K);
      if (BUFFERS > 1) announce((turn + 1) % DEPTH, buffer ^ 1);
      __syncthreads();
      multiply(sums, shared_address(shared_memory) + staged, warp_m, warp_n, 16 * warp_k, terms - k, lane);
      if (BUFFERS == 1 && k + TILE_K < terms) announce((turn + 1) % DEPTH, 0), __syncthreads();
    }

  auto result = [&](float sum, int i) {
    return sum * (0x1p-14f * __uint_as_float(tops[0])) * (0x1p-14f * __uint_as_float(tops[1])) + (ACCUMULATE && out.has(i) ? *out.at(i) : 0);
  };
  if constexpr (WARPS_K > 1) {
    // The warps that shared the terms share the joining too.
    constexpr int SHARERS = THREADS / WARPS_K;
    float* shares = (float*)shared_memory + threadIdx.x % SHARERS;
    __syncthreads();
    UNROLL for (int i = 0; i < SUMS; i++) shares[(warp_k * SUMS + i) * SHARERS] = sums[i];
    __syncthreads();
    for (int i = warp_k; i < SUMS; i += WARPS_K) {
      float sum = 0;
      UNROLL for (int from = 0; from < WARPS_K; from++) sum += shares[(from * SUMS + i) * SHARERS];
      if (out.has(i)) *out.at(i) = result(sum, i);
    }
  } else {
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = result(sums[i], i);
    UNROLL for (int i = 0; i < SUMS; i += PAIRS ? 2 : 1)
      if (out.has(i)) {
        if constexpr (PAIRS) *(float2*)out.at(i) = {sums[i], sums[i + 1]};
        else *out.at(i) = sums[i];
      }
  }
}
