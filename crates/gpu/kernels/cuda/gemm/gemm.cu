// Products with many rows, in tiles of 16 * WARPS weight rows by TOKENS input rows.
//
// The grid is persistent. One warp feeds a ring of weights and one a ring of input rows; the others
// unpack a strip each in registers and multiply. With ROUTED, the input is sorted by expert, and
// each tile of it has one expert's rows. RDNA has no room for the weights' ring: there each warp
// reads its strip from global memory, while the others multiply. An input may have been laid out
// for another product, whose tiles each hold SPREAD of these.
#include "gemm/lora.cuh"
#include "gemm/epilogue.cuh"
#include "common/pipeline.cuh"
#include "launch.h"

constexpr int WARPS = THREADS / 32;
constexpr int UNITS = K_TILES / SPLIT_GRANULE;  // A tile's columns can be cut between these.
constexpr int CHUNK_BYTES = TOKENS * 128;    // of the input
constexpr int WEIGHTS_AT = INPUT_STAGES * INPUT_STAGE_BYTES, BARRIERS_AT = WEIGHTS_AT + WEIGHT_STAGES * WEIGHT_STAGE_BYTES;
static_assert(BARRIERS_AT + 16 * (INPUT_STAGES + WEIGHT_STAGES) <= SHARED_BYTES && INPUT_STAGES >= 2 && INPUT_TILE_RATIO >= 1);

template <class P> constexpr int INPUT_STEP = P::STEP * CHUNK_BYTES <= INPUT_STAGE_BYTES ? P::STEP : 1;

// A block's work. Tiles that would leave a last wave half empty are cut along their columns into
// equal runs, one for each block; the rest go out whole.
struct Walk {
  int token_tiles, tiles, cut_tiles, runs, at, run_end, next_whole;
  int tile, first_chunk, end_chunk;

  DEV Walk(int token_tiles, int max_splits) : token_tiles(token_tiles), tiles(token_tiles * HEADS * Segments::SHARES) {
    const int blocks = gridDim.x, last_wave = tiles % blocks;
    cut_tiles = max_splits > 1 && last_wave ? min(tiles, last_wave + blocks) : 0;
    runs = max(1, min(blocks, cut_tiles * max_splits));
    at = run_start(blockIdx.x), run_end = run_start(blockIdx.x + 1), next_whole = cut_tiles + blockIdx.x;
  }
  DEV int run_start(int block) const { return min(block, runs) * cut_tiles * UNITS / runs; }
  DEV bool next() {
    if (at < run_end) {
      const int first = at % UNITS, end = min(UNITS, first + run_end - at);
      tile = at / UNITS, first_chunk = first * SPLIT_GRANULE, end_chunk = end * SPLIT_GRANULE, at += end - first;
    } else {
      tile = next_whole, first_chunk = 0, end_chunk = K_TILES, next_whole += gridDim.x;
    }
    return tile < tiles;
  }
  // Neighbours share whatever is larger: an expert's input, or else the weights.
  DEV int token_tile() const { return ROUTED ? tile / Segments::SHARES : tile % token_tiles; }
  DEV int share() const { return (ROUTED ? tile : tile / token_tiles) % Segments::SHARES; }
  DEV int head() const { return HEADS == 1 ? 0 : tile / token_tiles / Segments::SHARES; }
  DEV int group(const Args& args) const { return ROUTED ? args.tile_experts[token_tile()] : head(); }
};

DEV void feed_weights(const Args& args, Walk walk, u32 base, Ring<WEIGHT_STAGES> ring) {
  while (walk.next())
    Segments::with_share(walk.share(), args.segments, [&](auto part, const SegmentData& data, int share) {
      using P = decltype(part);
      constexpr int STRIP_BYTES = K_TILES * P::Format::CHUNK_BYTES;
      const u8* strips = data.tiles + (u64(walk.group(args)) * P::STRIPS + share * WARPS) * STRIP_BYTES;
      const int last = P::STRIPS % WARPS ? P::STRIPS - 1 - share * WARPS : WARPS;  // Warps past the end repeat it.
      ROLLED for (int chunk = walk.first_chunk; chunk < walk.end_chunk; chunk += P::STEP, ring.advance()) {
        ring.await_empty();
        copy_bulk<WARPS, TOKENS <= 64>(base + WEIGHTS_AT + ring.at * WEIGHT_STAGE_BYTES, P::STEP_BYTES, ring.full(), [&](int warp) {
          return strips + (min(warp, last) * STRIP_BYTES + chunk * P::Format::CHUNK_BYTES);
        });
        __syncwarp();
      }
    });
}

DEV void feed_input(const Args& args, Walk walk, u32 base, Ring<INPUT_STAGES> ring) {
  while (walk.next())
    Segments::with_share(walk.share(), args.segments, [&](auto part, const SegmentData&, int) {
      using P = decltype(part);
      constexpr int STEP = INPUT_STEP<P>, PIECES = INPUT_TILE_RATIO > 1 ? STEP : 1, PITCH = INPUT_TILE_RATIO * CHUNK_BYTES;
      const u8* chunks = (const u8*)args.input.values + (u64(walk.token_tile() / INPUT_TILE_RATIO) * HEADS + walk.head()) * (K_TILES * PITCH);
      chunks += walk.token_tile() % INPUT_TILE_RATIO * CHUNK_BYTES;
      ROLLED for (int chunk = walk.first_chunk; chunk < walk.end_chunk; chunk += STEP, ring.advance()) {
        ring.await_empty();
        copy_bulk<PIECES, false>(base + ring.at * INPUT_STAGE_BYTES, STEP / PIECES * CHUNK_BYTES, ring.full(), [&](int piece) {
          return chunks + (chunk + piece) * PITCH;
        });
        __syncwarp();
      }
      if constexpr (P::RANK > 0) {
        if (walk.first_chunk > 0) return;  // The tile's owner adds the adapter.
        const u8* narrow = (const u8*)low_rank_of<P>(args).narrow.values + u64(walk.token_tile()) * CHUNK_BYTES;
        ring.await_empty();
        copy_bulk<1, false>(base + ring.at * INPUT_STAGE_BYTES, CHUNK_BYTES, ring.full(), [&](int) { return narrow; });
        __syncwarp();
        ring.advance();
      }
    });
}

// Adds the product of a chunk, which is zero after 16 * STEPS columns. It may still be in flight afterwards, but the one before it is not.
template <int STEPS = 4> DEV void multiply_chunk(float (&sums)[TOKENS / 2], u32* a, u32 input, int lane) {
#if HAS_WGMMA
  UNROLL for (int i = 0; i < 4 * STEPS; i++) pin(a[i]);
  wgmma_begin();
  UNROLL for (int step = 0; step < STEPS; step++) wgmma(sums, a + 4 * step, (input & 0x3ffff) / 16 + 2 * step);
  wgmma_commit();
  wgmma_await<1>();
#elif RDNA
  const int token = given_column();
  UNROLL for (int step = 0; step < STEPS; step++) {
    const Factor weights = factor_of(a + 4 * step, own_row());
    UNROLL for (int first = 0; first < TOKENS; first += 16)
      multiply_tile(sums + first / 2, weights, factor_from([&](int eight) {
        return *(const uint4*)(shared_pointer(input + 128 * token + 16 * ((2 * step + eight) ^ token % 8)) + 128 * first);
      }));
    settle(sums, TOKENS / 2);
  }
#else
  UNROLL for (int half = 0; half < ceil_div(STEPS, 2); half++)
    UNROLL for (int eight = 0; eight < TOKENS / 8; eight++) {
      u32 b[4];
      load_matrices(b, input + 1024 * eight + 128 * (lane % 8) + 16 * ((4 * half + lane / 8) ^ lane % 8));
      mma(sums + 4 * eight, a + 8 * half, b[0], b[1]);
      mma(sums + 4 * eight, a + 8 * half + 4, b[2], b[3]);
    }
#endif
}

DEV void await_products() {
#if HAS_WGMMA
  wgmma_await<0>();
#else
  __syncwarp();
#endif
}

// A cut tile belongs to the block with its first columns, which adds the later blocks' sums in
// order. They computed those first of all, so it never waits long. Returns whether this block owns it.
DEV bool join_cut(const Args& args, const Walk& walk, float (&sums)[TOKENS / 2], int warp, int lane) {
  const int slot = blockIdx.x * WARPS + warp;
  float4* cut = args.partials + slot * TOKENS * 4 + lane;
  if (walk.first_chunk > 0) {
    UNROLL for (int i = 0; i < TOKENS / 2; i += 4) __stcg(cut + 8 * i, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    __syncwarp();
    if (!lane) raise_flag(args.flags + slot);
    return false;
  }
  if (walk.end_chunk == K_TILES) return true;
  const bool is_peer = walk.run_start(blockIdx.x + 1 + lane) < (walk.tile + 1) * UNITS;
  u32* flag = args.flags + slot + (1 + lane) * WARPS;
  for (bool waiting = is_peer; __ballot_sync(~0u, waiting);) waiting = waiting && !is_raised(flag);
  if (is_peer) *flag = 0;
  __syncwarp();
  for (int peers = __popc(__ballot_sync(~0u, is_peer)); peers > 0; peers--) {
    cut += WARPS * TOKENS * 4;
    UNROLL for (int i = 0; i < TOKENS / 2; i += 4) {
      const float4 theirs = __ldcg(cut + 8 * i);
      sums[i] += theirs.x, sums[i + 1] += theirs.y, sums[i + 2] += theirs.z, sums[i + 3] += theirs.w;
    }
  }
  return true;
}

DEV void multiply(const Args& args, Walk walk, int live_rows, u32 base, Ring<WEIGHT_STAGES> weights, Ring<INPUT_STAGES> input, int warp) {
  // Through a shuffle, or the compiler reads the special register again in the inner loop.
  const int lane = RDNA ? threadIdx.x % 32 : __shfl_sync(~0u, threadIdx.x % 32, threadIdx.x % 32);
  // Without this __syncwarp the compiler takes the loop for divergent, and builds descriptors in vector registers.
  for (; walk.next(); __syncwarp())
    Segments::with_share(walk.share(), args.segments, [&](auto part, const SegmentData& data, int share) {
      using P = decltype(part);
      constexpr int STEP = INPUT_STEP<P>;
      const int strip = share * WARPS + warp;
      float2 inverse_scales = ((const float2*)data.inverse_scales)[8 * (u64(walk.group(args)) * P::STRIPS + min(strip, P::STRIPS - 1)) + lane / 4];
      // What the ending needs of each input row is fetched ahead, spread over the lanes.
      const int first_row = walk.token_tile() * TOKENS;
      constexpr bool SCATTERS = ROUTED && !StripOutput<P, HEADS>::GATED;
      float row_scales[ceil_div(TOKENS, 32)];
      int row_places[ceil_div(TOKENS, 32)];
      UNROLL for (int i = 0; i < ceil_div(TOKENS, 32); i++) {
        if (SCALED) row_scales[i] = args.input.scales[first_row + (32 * i + lane) % TOKENS];
        if (SCATTERS) row_places[i] = args.scatter[first_row + (32 * i + lane) % TOKENS];
      }
      Expansion<TOKENS> expansion;
      if constexpr (P::RANK > 0) expansion.fetch(low_rank_of<P>(args), data, min(strip, P::STRIPS - 1), first_row, lane);
      float sums[TOKENS / 2];
      UNROLL for (int i = 0; i < TOKENS / 2; i++) sums[i] = 0, pin(sums[i]);

      u32 held = 0;  // the input stage that the product in flight still reads
      ROLLED for (int first = walk.first_chunk; first < walk.end_chunk; first += P::STEP, weights.advance()) {
#if RDNA
        const u64 chunks_before = (u64(walk.group(args)) * P::STRIPS + min(strip, P::STRIPS - 1)) * K_TILES + first;
        const typename P::Format format(data.tiles + chunks_before * P::Format::CHUNK_BYTES, lane);
#else
        weights.await_full();
        const typename P::Format format(shared_pointer(base + WEIGHTS_AT + weights.at * WEIGHT_STAGE_BYTES + warp * P::STEP_BYTES), lane);
#endif
        UNROLL for (int chunk = 0; chunk < P::STEP; chunk++) {
          u32 a[16];
          format.unpack(a, chunk);
          if (chunk % STEP == 0) input.await_full();
          multiply_chunk(sums, a, base + input.at * INPUT_STAGE_BYTES + chunk % STEP * CHUNK_BYTES, lane);
          if (chunk % STEP == 0 && (chunk > 0 || first > walk.first_chunk) && !lane) arrive(held);
          if ((chunk + 1) % STEP == 0) held = input.empty(), input.advance();
        }
        if (P::STEP % 2) await_products();  // The next turn would overwrite the registers in flight.
        if (!RDNA) weights.release();
      }
      await_products();
      UNROLL for (int i = 0; i < TOKENS / 2; i++) pin(sums[i]);
      if (!lane) arrive(held);

      if (!ROUTED && !join_cut(args, walk, sums, warp, unhoisted(lane))) return;
      if constexpr (P::RANK > 0) {
        expansion.template adopt<SCALED>(sums, inverse_scales, row_scales);
        UNROLL for (int i = 0; i < TOKENS / 2; i++) pin(sums[i]);
        input.await_full();
        multiply_chunk<ceil_div(P::RANK, 16)>(sums, expansion.weights, base + input.at * INPUT_STAGE_BYTES, lane);
        await_products();
        UNROLL for (int i = 0; i < TOKENS / 2; i++) pin(sums[i]);
        input.release();
        input.advance();
      }
      if (strip >= P::STRIPS) return;
#if RDNA
      UNROLL for (int i = 0; i < TOKENS / 2; i += 8) to_fragments(sums + i);
#endif
      const StripOutput<P, HEADS> output(data, inverse_scales, walk.head(), strip, SCATTERS ? 0 : first_row, live_rows - first_row);
      const int own = unhoisted(lane);
      UNROLL for (int row = 0; row < TOKENS; row += 8) {
        float scales[2];
        int places[2];
        UNROLL for (int i = 0; i < 2; i++) {
          const int holder = row % 32 + 2 * (own % 4) + i;
          scales[i] = SCALED || P::RANK ? __shfl_sync(~0u, row_scales[row / 32], holder) : OPERAND_SCALE;
          if (SCATTERS) places[i] = __shfl_sync(~0u, row_places[row / 32], holder);
        }
        if constexpr (SCATTERS) output.scatter(sums + row / 2, places, scales);
        else output.store(sums + row / 2, row, scales);
      }
    });
}

KERNEL(gemm, 1) {
  const u32 base = __shfl_sync(~0u, shared_address(shared_memory), 0);
  const int warp = warp_index();
  const Ring<WEIGHT_STAGES> weights{base + BARRIERS_AT};
  const Ring<INPUT_STAGES> input{weights.end()};
  weights.init(COPY_ARRIVALS, WARPS);
  input.init(COPY_ARRIVALS, WARPS);
  __syncthreads();
  launch_next();
  // Unless routing decides which they are, or training has just written them, weights need not wait for the previous kernel.
  if (ROUTED || MUTABLE_WEIGHTS || warp != WARPS) pdl_wait(args.timestamp);
  const int live_rows = __shfl_sync(~0u, *args.live_rows, 0);
  const Walk walk(ceil_div(live_rows, TOKENS), args.max_splits);

  // The largest tiles need the registers of the feeders, which then form a warpgroup of their own.
  constexpr bool BORROWS = PRODUCER_THREADS == 128;
  if (warp >= WARPS) {
#if HAS_WGMMA
    if (BORROWS) keep_registers<40>();
#endif
    if (!RDNA && warp == WARPS) feed_weights(args, walk, base, weights);
    else if (RDNA || warp == WARPS + 1) feed_input(args, walk, base, input);
    await_own_copies();
  } else {
#if HAS_WGMMA
    if (BORROWS) claim_registers<232>();
#endif
    multiply(args, walk, live_rows, base, weights, input, warp);
  }
}
