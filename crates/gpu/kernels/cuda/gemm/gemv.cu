// Products with a few rows, which are bound by the weights' bandwidth.
//
// The grid is (shares of the parts, heads, tiles of TOKENS rows). A block owns whole strips, which are
// one run of bytes. A helper warp streams that through a ring, starting before the previous kernel has
// finished, and the other warps take its steps in turn. After each GROUP of strips they add their sums.
// On RDNA, where nothing copies in the background, there is neither helper nor ring: each warp reads its own steps.
#include "gemm/epilogue.cuh"
#include "common/pdl.cuh"
#include "common/pipeline.cuh"
#include "launch.h"
#include "row_program.h"

constexpr int WARPS = THREADS / 32;
constexpr int INPUT_BYTES = K_TILES * TOKENS * 128, MOST_PIECES = 32, PIECE_BYTES = 12 << 10;

struct Shared {
  // A prologue leaves all heads here. Otherwise only this block's is fetched.
  u8 input[INPUT_BYTES * (HAS_PROLOGUE ? INPUT_HEADS : 1)];
#if !RDNA
  u8 ring[PIPELINE_BYTES];
#endif
  float2 sums[REDUCE_BUFFERS][REDUCE_TILES][WARPS][TOKENS][8];
  u64 barriers[2 * MOST_PIECES], input_fetched, padding;
  float scales[8];
  float scratch[SCRATCH_FLOATS + 4];
};
static_assert(sizeof(Shared) <= SHARED_BYTES && REDUCE_TILES <= WARPS && (TOKENS <= 4 || !HAS_PROLOGUE));

// A block's share of a part. PIECE steps make one copy.
template <class P> struct Stream {
  static constexpr int STEPS = K_TILES / P::STEP, STRIP_BYTES = STEPS * P::STEP_BYTES;
  static constexpr int PIECE = WARPS * P::STEP_BYTES <= PIECE_BYTES ? WARPS : WARPS / 2;
  // Whole rounds of the warps, so that none can mistake a barrier's earlier phase for its own.
  static constexpr int ROUND = WARPS / PIECE, PIECES = least(PIPELINE_BYTES / (PIECE * P::STEP_BYTES), MOST_PIECES) / ROUND * ROUND;
  static_assert(WARPS % PIECE == 0 && (RDNA || PIECES > 0));

  int first_strip, strips;
  DEV explicit Stream(int share) : first_strip(share * P::STRIPS / P::SHARES), strips((share + 1) * P::STRIPS / P::SHARES - first_strip) {}
  DEV u64 first_in(int group) const { return u64(group) * P::STRIPS + first_strip; }
};

DEV int group_of(const Args& args) {
  return ROUTED ? int(__ldcg(args.experts.row(args.grid.block_z()) + args.grid.block_y())) : args.grid.block_y();
}

#if RDNA
// Leaves the sums of a strip's steps from `start` on, for each token. So few would leave most of a WMMA empty.
template <class P> DEV void dot_steps(const u8* strip, u32 start, u32 input, float2 (&sums)[TOKENS][8]) {
  const int lane = threadIdx.x % 32;
  float totals[TOKENS][2] = {};
  ROLLED for (u32 at = start; at < K_TILES / P::STEP; at += WARPS) {
    const typename P::Format format(strip + at * P::STEP_BYTES, lane);
    const u32* pairs = (const u32*)shared_pointer(input + at * P::STEP * (TOKENS * 128)) + lane % 4;
    UNROLL for (int chunk = 0; chunk < P::STEP; chunk++) {
      u32 a[16];
      format.unpack(a, chunk);
      UNROLL for (int token = 0; token < TOKENS; token++)
        UNROLL for (int i = 0; i < 16; i++) totals[token][i % 2] = dot2(a[i], pairs[32 * (chunk * TOKENS + token) + 4 * (i / 2 ^ token)], totals[token][i % 2]);
    }
  }
  UNROLL for (int token = 0; token < TOKENS; token++) {
    const float2 total = {across_lanes<Add, 1, 4>(totals[token][0]), across_lanes<Add, 1, 4>(totals[token][1])};
    if (lane % 4 == 0) sums[token][lane / 4] = total;
  }
}
#else
template <class P> DEV void feed(const Args& args, const SegmentData& part, Stream<P> stream, Shared& shared) {
  using S = Stream<P>;
  constexpr int BYTES = S::PIECE * P::STEP_BYTES;
  const int bytes = stream.strips * S::STRIP_BYTES;
  auto weights_of = [&](int group) { return part.tiles + stream.first_in(group) * S::STRIP_BYTES; };
  const u32 input_fetched = shared_address(&shared.input_fetched);
  args.prefetch_token.take(input_fetched);
  if constexpr (ROUTED) {
    // A choice from an earlier launch is most likely in memory by now, but until the wait it is only a guess.
    if (HAS_PDL && !HAS_PROLOGUE) {
      const u8* guessed = weights_of(min(max(group_of(args), 0), EXPERTS - 1));
      for (int at = 0; at < min(bytes, PIPELINE_BYTES); at += BYTES) prefetch_bulk(guessed + at, min(BYTES, bytes - at));
    }
    if (HAS_PROLOGUE) await(input_fetched, 0);
    else await_previous_grid();
  }
  const u8* weights = weights_of(group_of(args));

  // More bytes in flight than fill the bus would only delay the loads that other warps wait for.
  const int flight = min(max((args.bytes_in_flight + BYTES / 2) / BYTES, 2), S::PIECES);
  Ring<S::PIECES> ring{shared_address(shared.barriers)}, oldest = ring;
  ROLLED for (int at = 0; at < bytes; at += BYTES, ring.advance()) {
    if (at >= flight * BYTES) oldest.await_full(), oldest.advance();
    ring.await_empty();
    copy_bulk<1, true>(shared_address(shared.ring) + ring.at * BYTES, min(BYTES, bytes - at), ring.full(), [&](int) { return weights + at; });
    __syncwarp();
  }
  args.prefetch_token.pass();
  await_own_copies();
}
#endif

// Brings the block's rows into shared memory, and returns the address of its head there.
DEV u32 fetch_input(const Args& args, Shared& shared) {
  const int tile = args.grid.block_z(), first_row = tile * TOKENS, head = INPUT_HEADS == 1 ? 0 : args.grid.block_y();
  if constexpr (HAS_PROLOGUE) {
    const Operand staged{(u16*)shared.input, shared.scales, TOKENS / 2};
    const bool leader = !args.grid.block_x() && !args.grid.block_y();
    ROLLED for (int row = 0; row < TOKENS; row++) {
      if (row && args.rows[first_row + row].position < 0) break;
      row_program(args, first_row + row, leader, shared.scratch, staged, row);
      meet();
    }
    return shared_address(shared.input) + head * INPUT_BYTES;
  } else {
    const u8* from = (const u8*)args.input.values + (u64(tile) * INPUT_HEADS + head) * INPUT_BYTES;
    pdl_wait(args.timestamp);
    for (int at = 16 * threadIdx.x; at < INPUT_BYTES; at += 16 * THREADS) copy16(shared_address(shared.input) + at, from + at);
    if (threadIdx.x < TOKENS) shared.scales[threadIdx.x] = args.input.scale(first_row + threadIdx.x);
    await_own_copies();
    meet();
    return shared_address(shared.input);
  }
}

template <class P> DEV void multiply(const Args& args, const SegmentData& part, Stream<P> stream, Shared& shared) {
  using S = Stream<P>;
  const int lane = threadIdx.x % 32, warp = warp_index(), g = lane / 4, t = lane % 4;
  const int head = args.grid.block_y(), first_row = args.grid.block_z() * TOKENS, live_rows = min(TOKENS, *args.live_rows - first_row);
  u32 input;
  auto fetch = [&] {
    input = fetch_input(args, shared);
    if (!RDNA && !threadIdx.x) arrive(shared_address(&shared.input_fetched));
  };
  if (ROUTED) fetch();
  const float2* unlifts = (const float2*)part.inverse_scales + 8 * stream.first_in(group_of(args)) + g;
  float2 inverse_scales = unlifts[8 * min(warp, stream.strips - 1)];
  if (!ROUTED) fetch();

#if RDNA
  const u8* weights = part.tiles + stream.first_in(__shfl_sync(~0u, group_of(args), 0)) * S::STRIP_BYTES;
#else
  // Columns past TOKENS repeat the first ones, which makes their loads broadcasts.
  const int token = lane % TOKENS;
  input += 128 * token + 16 * (lane / 8 ^ token);
  Ring<S::PIECES> ring{shared_address(shared.barriers), u32(warp / S::PIECE)};
#endif
  u32 step = warp;
  ROLLED for (int first = 0; first < stream.strips; first += REDUCE_TILES) {
    const int count = min(REDUCE_TILES, stream.strips - first);
    auto& sums = shared.sums[first / REDUCE_TILES % REDUCE_BUFFERS];
    while (step < (first + count) * S::STEPS) {
      const u32 strip = step / S::STEPS - first, start = step % S::STEPS;
#if RDNA
      dot_steps<P>(weights + u64(first + strip) * S::STRIP_BYTES, start, input, sums[strip][start]);
      step += ceil_div(S::STEPS - start, WARPS) * WARPS;
#else
      float chains[2][4] = {};  // One chain of mma would wait for its own latency.
      ROLLED for (u32 at = start; at < S::STEPS; at += WARPS, step += WARPS, ring.advance(S::ROUND)) {
        ring.await_full();
        const typename P::Format format(shared.ring + (ring.at * S::PIECE + warp % S::PIECE) * P::STEP_BYTES, lane);
        UNROLL for (int chunk = 0; chunk < P::STEP; chunk++) {
          u32 a[16], b[8];
          const u32 columns = input + (at * P::STEP + chunk) * (TOKENS * 128);
          load_matrices(b, columns);
          load_matrices(b + 4, columns ^ 64);
          format.unpack(a, chunk);
          UNROLL for (int i = 0; i < 4; i++) mma(chains[i % 2], a + 4 * i, b[2 * i], b[2 * i + 1]);
        }
        // The slot is free only once its values have arrived, which the products prove.
        pin(chains[0][0]), pin(chains[1][0]);
        __syncwarp();
        ring.release();
      }
      UNROLL for (int i = 0; i < least(2, TOKENS); i++)
        if (2 * t + i < TOKENS) sums[strip][start][2 * t + i][g] = {chains[0][i] + chains[1][i], chains[0][i + 2] + chains[1][i + 2]};
#endif
    }

    meet();
    if (warp >= count) continue;
    float totals[4] = {}, scales[2];
    UNROLL for (int i = 0; i < 2; i++) {
      scales[i] = shared.scales[(2 * t + i) % TOKENS];
      UNROLL for (int start = 0; start < least(WARPS, S::STEPS); start++) {
        const float2 sum = sums[warp][start][(2 * t + i) % TOKENS][g];
        totals[i] += sum.x, totals[i + 2] += sum.y;
      }
    }
    StripOutput<P, HEADS>(part, inverse_scales, head, stream.first_strip + first + warp, first_row, live_rows).store(totals, 0, scales);
    if (first + REDUCE_TILES < stream.strips) inverse_scales = unlifts[8 * min(first + REDUCE_TILES + warp, stream.strips - 1)];
  }
}

KERNEL(gemv, 2) {
  launch_next();
  const int tile = args.grid.block_z();
  if (args.grid.is_padding() || (tile && args.rows[tile * TOKENS].position < 0)) {
    if (threadIdx.x) return;
    await_previous_grid();
    return args.prefetch_token.pass();
  }
  Shared& shared = *(Shared*)shared_memory;
  Segments::with_share(args.grid.block_x(), args.segments, [&](auto part, const SegmentData& data, int share) {
    using S = Stream<decltype(part)>;
#if RDNA
    multiply(args, data, S(share), shared);
#else
    Ring<S::PIECES>{shared_address(shared.barriers)}.init(COPY_ARRIVALS, S::PIECE);
    if (!threadIdx.x) init_barrier(shared_address(&shared.input_fetched), 1);
    __syncthreads();
    if (warp_index() == WARPS) feed(args, data, S(share), shared);
    else multiply(args, data, S(share), shared);
#endif
  });
}
