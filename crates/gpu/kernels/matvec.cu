// Products with a few rows, which are bound by the weights' bandwidth.
//
// The grid is (shares of the parts, heads, tiles of TOKENS rows). A block owns whole strips, which
// are one run of bytes, and cuts that into an equal run for each warp. A warp streams its run through a
// ring of its own, and fills the ring before the previous kernel has finished. A strip that is cut
// belongs to the warp with its first columns, which adds the later warps' sums in order.
#include "product.cuh"
#include "launch.h"
#include "row_program.h"

constexpr int WARPS = THREADS / 32;
constexpr int INPUT_BYTES = CHUNKS * TOKENS * 128;

struct Shared {
  float4 cut_sums[WARPS][32];
  u64 barriers[WARPS][16];
  float scales[32];
  // A prologue leaves all heads here. Otherwise only this block's is fetched.
  u8 input[INPUT_BYTES * (HAS_PROLOGUE ? INPUT_HEADS : 1)];
  u8 rings[WARPS][RING_SLOTS][SLOT_BYTES];
  float scratch[SCRATCH_FLOATS + 4];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && RING_SLOTS <= 16);

// Brings the block's rows into shared memory, and returns the address of its head there.
DEV u32 fetch_input(const Args& args, Shared& shared) {
  const int first_row = blockIdx.z * TOKENS, head = INPUT_HEADS == 1 ? 0 : blockIdx.y;
  if constexpr (HAS_PROLOGUE) {
    const Operand staged{(u16*)shared.input, shared.scales, TOKENS / 2};
    ROLLED for (int row = 0; row < TOKENS; row++) {
      if (row && args.rows[first_row + row].position < 0) break;
      row_program(args, first_row + row, !blockIdx.x && !blockIdx.y, shared.scratch, staged, row);
      __syncthreads();
    }
    return shared_address(shared.input) + head * INPUT_BYTES;
  } else {
    await_previous(args.stamp);
    const u8* from = (const u8*)args.input.values + (u64(blockIdx.z) * INPUT_HEADS + head) * INPUT_BYTES;
    for (int at = 16 * threadIdx.x; at < INPUT_BYTES; at += 16 * THREADS) copy16(shared_address(shared.input) + at, from + at);
    if (threadIdx.x < TOKENS) shared.scales[threadIdx.x] = args.input.scale(first_row + threadIdx.x);
    await_own_copies();
    __syncthreads();
    return shared_address(shared.input);
  }
}

template <class P> DEV void multiply(const Args& args, const PartData& part, int share) {
  constexpr int STEPS = CHUNKS / P::STEP;  // in a strip
  Shared& shared = *(Shared*)shared_memory;
  const int lane = threadIdx.x % 32, warp = warp_index();
  const int first_strip = share * P::STRIPS / P::SHARES;
  const int steps = ((share + 1) * P::STRIPS / P::SHARES - first_strip) * STEPS;
  auto run_start = [&](int of_warp) { return (of_warp * steps + WARPS - 1) / WARPS; };
  const int begin = run_start(warp), end = run_start(warp + 1);

  const u32 barriers = shared_address(shared.barriers[warp]);
  if (lane < RING_SLOTS) init_barrier(barriers + 8 * lane, COPY_ARRIVALS);
  __syncwarp();

  // Which expert's weights to fetch is itself a result of earlier work.
  u32 input = 0;
  if (ROUTED) input = fetch_input(args, shared);
  const int group = ROUTED ? int(args.experts.row(blockIdx.z)[blockIdx.y]) : blockIdx.y;
  const u64 group_strip = u64(group) * P::STRIPS + first_strip;
  const u8* weights = part.tiles + group_strip * (STEPS * P::STEP_BYTES);
  auto request = [&](int step, int slot) {
    auto source = [&](int) { return weights + u64(step) * P::STEP_BYTES; };
    if (step < end) copy_bulk<1, true>(shared_address(shared.rings[warp][slot]), P::STEP_BYTES, barriers + 8 * slot, source);
  };
  auto unlift_of = [&](int strip) { return ((const float2*)part.unlift)[8 * (group_strip + strip) + lane / 4]; };
  ROLLED for (int slot = 0; slot < RING_SLOTS; slot++) request(begin + slot, slot);
  float2 unlift = begin < end ? unlift_of(begin / STEPS) : float2{};
  const int live_rows = min(TOKENS, *args.live_rows - blockIdx.z * TOKENS);
  if (!ROUTED) input = fetch_input(args, shared);

  const float2 scale = {shared.scales[2 * (lane % 4) % TOKENS], shared.scales[(2 * (lane % 4) + 1) % TOKENS]};
  auto store = [&](const float* sums, int strip) {
    finish<P, HEADS>(part, sums, unlift, scale, first_strip + strip, {int(blockIdx.y), int(blockIdx.z) * TOKENS, live_rows, nullptr});
  };
  // Columns past TOKENS repeat the first ones, which makes their loads broadcasts.
  const int token = lane % TOKENS;
  input += 128 * token + 16 * (lane / 8 ^ token);

  float sums[4] = {};
  bool owns_cut_strip = false;
  int slot = 0, lap = 0;
  ROLLED for (int step = begin; step < end;) {
    const int strip = step / STEPS, strip_start = strip * STEPS, stop = min(end, strip_start + STEPS);
    const bool owned = step == strip_start;
    if (step > begin) unlift = unlift_of(strip);
    float chains[4][4] = {};  // One chain of mma would wait for its own latency.
    ROLLED for (; step < stop; step++) {
      await(barriers + 8 * slot, lap);
      const typename P::Format format(shared.rings[warp][slot], lane);
      UNROLL for (int chunk = 0; chunk < P::STEP; chunk++) {
        u32 a[16], b[8];
        const u32 columns = input + ((step - strip_start) * P::STEP + chunk) * (TOKENS * 128);
        load_matrices(b, columns);
        load_matrices(b + 4, columns ^ 64);
        format.unpack(a, chunk);
        UNROLL for (int i = 0; i < 4; i++) mma(chains[i], a + 4 * i, b[2 * i], b[2 * i + 1]);
      }
      // The slot is free only once its values have arrived, which the products prove.
      UNROLL for (int i = 0; i < 4; i++) pin(chains[i][0]);
      __syncwarp();
      request(step + RING_SLOTS, slot);
      if (++slot == RING_SLOTS) slot = 0, lap ^= 1;
    }
    UNROLL for (int i = 0; i < 4; i++) sums[i] = (chains[0][i] + chains[1][i]) + (chains[2][i] + chains[3][i]);
    if (!owned) shared.cut_sums[warp][lane] = {sums[0], sums[1], sums[2], sums[3]};
    else if (stop == strip_start + STEPS) store(sums, strip);
    else owns_cut_strip = true;
  }

  __syncthreads();
  if (!owns_cut_strip) return;
  const int strip = end / STEPS;
  UNROLL for (int later = 1; later < WARPS; later++) {
    const int start = run_start(later);
    if (later <= warp || start >= (strip + 1) * STEPS || start == run_start(later + 1)) continue;
    const float4 cut = shared.cut_sums[later][lane];
    sums[0] += cut.x, sums[1] += cut.y, sums[2] += cut.z, sums[3] += cut.w;
  }
  store(sums, strip);
}

// Two blocks fit an SM, so that the next kernel's weights arrive while this one works.
KERNEL(matvec, 2) {
  launch_next();
  if (blockIdx.z && args.rows[blockIdx.z * TOKENS].position < 0) return;
  Parts::with_share(blockIdx.x, args.parts, [&](auto part, const PartData& data, int share) {
    multiply<decltype(part)>(args, data, share);
  });
}
