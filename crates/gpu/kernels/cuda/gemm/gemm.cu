// Quantized GEMM for many tokens: y[token, row] = sum over k of W[row, k] * x[token, k], followed by an
// epilogue. With ROUTED it is the grouped GEMM of a MoE layer: the input is sorted by expert, and each input
// tile belongs to one expert.
//
// Grid:  persistent, at most one block per SM, looping over output tiles of up to 16 * WARPS weight rows by
// TOKENS
//        input rows. Stream-K balances the last wave.
// Warps: one producer streams weights into a shared-memory pipeline and another streams the input (TMA, or
//        cp.async). Each of WARPS consumers dequantizes one row tile in registers, and multiplies with wgmma,
//        mma or WMMA. RDNA has no room for the weight pipeline: there each consumer reads its weights from
//        global memory while the others multiply.
// From GemmConfig:
//   Segments, K_TILES                  the weight matrices (epilogue.cuh), and K / 64 rounded up
//   TOKENS                             input rows per tile
//   HEADS                              the matrices of a batched GEMM, one for each head
//   ROUTED                             whether this is a grouped GEMM
//   SCALED                             whether the input has a scale for each row
//   INPUT_TILE_RATIO                   our input tiles per tile of the operand; above 1 if that was laid out
//                                      for another GEMM
//   SPLIT_GRANULE                      Stream-K splits K at multiples of this many K tiles
//   ALIGNED_SPLITS                     see scheduler.cuh
//   WEIGHT_STAGES, WEIGHT_STAGE_BYTES  the weight pipeline
//   INPUT_STAGES, INPUT_STAGE_BYTES    the input pipeline
//   MUTABLE_WEIGHTS                    whether an earlier kernel of the step may write the weights
#include "gemm/lora.cuh"
#include "gemm/epilogue.cuh"
#include "common/pipeline.cuh"
#include "launch.h"
#include "gemm/scheduler.cuh"

constexpr int INPUT_TILE_BYTES = TOKENS * 128;  // one K tile of the input
constexpr int WEIGHTS_OFFSET = INPUT_STAGES * INPUT_STAGE_BYTES;
constexpr int BARRIERS_OFFSET = WEIGHTS_OFFSET + WEIGHT_STAGES * WEIGHT_STAGE_BYTES;
static_assert(BARRIERS_OFFSET + 16 * (INPUT_STAGES + WEIGHT_STAGES) <= SHARED_BYTES && INPUT_STAGES >= 2 &&
              INPUT_TILE_RATIO >= 1);

// The K tiles in a stage of the input pipeline: a whole K step if that fits, and otherwise one.
template <class Seg>
constexpr int INPUT_STAGE_K_TILES = Seg::K_STEP * INPUT_TILE_BYTES <= INPUT_STAGE_BYTES ? Seg::K_STEP : 1;

// The row tiles in an output tile. Any further warps only repeat the last one's work.
template <class Seg> constexpr int BUSY_WARPS = ceil_div(Seg::ROW_TILES, Seg::WORK_TILES);

// ---- Producers ----

DEV void produce_weights(const Args& args, TileScheduler scheduler, u32 base, Pipeline<WEIGHT_STAGES> pipe) {
  while (scheduler.next())
    Segments::with_work_tile(scheduler.work_tile(), args.segments,
                             [&](auto segment, const SegmentData& data, int work_tile) {
      using Seg = decltype(segment);
      constexpr int ROW_TILE_BYTES = K_TILES * Seg::Format::K_TILE_BYTES;
      constexpr int BUSY = BUSY_WARPS<Seg>;
      const u8* row_tiles =
          data.tiles + (u64(scheduler.matrix(args)) * Seg::ROW_TILES + work_tile * BUSY) * ROW_TILE_BYTES;
      // Warps past the end of the matrix repeat its last row tile.
      const int last = Seg::ROW_TILES % BUSY ? Seg::ROW_TILES - 1 - work_tile * BUSY : BUSY;
      NO_UNROLL
      for (int k_tile = scheduler.first_k_tile; k_tile < scheduler.end_k_tile;
           k_tile += Seg::K_STEP, pipe.advance()) {
        pipe.wait_empty();
        copy_bulk<BUSY, TOKENS <= 64>(base + WEIGHTS_OFFSET + pipe.stage * WEIGHT_STAGE_BYTES,
                                      Seg::K_STEP_BYTES, pipe.full(), [&](int warp) {
          return row_tiles + (min(warp, last) * ROW_TILE_BYTES + k_tile * Seg::Format::K_TILE_BYTES);
        });
        __syncwarp();
      }
    });
}

DEV void produce_input(const Args& args, TileScheduler scheduler, u32 base, Pipeline<INPUT_STAGES> pipe) {
  while (scheduler.next())
    Segments::with_work_tile(scheduler.work_tile(), args.segments,
                             [&](auto segment, const SegmentData&, int) {
      using Seg = decltype(segment);
      constexpr int STAGE_K_TILES = INPUT_STAGE_K_TILES<Seg>;
      constexpr int PIECES = INPUT_TILE_RATIO > 1 ? STAGE_K_TILES : 1;
      constexpr int PITCH = INPUT_TILE_RATIO * INPUT_TILE_BYTES;
      const u8* input_tiles =
          (const u8*)args.input.values +
          (u64(scheduler.token_tile() / INPUT_TILE_RATIO) * HEADS + scheduler.head()) * (K_TILES * PITCH);
      input_tiles += scheduler.token_tile() % INPUT_TILE_RATIO * INPUT_TILE_BYTES;
      NO_UNROLL
      for (int k_tile = scheduler.first_k_tile; k_tile < scheduler.end_k_tile;
           k_tile += STAGE_K_TILES, pipe.advance()) {
        pipe.wait_empty();
        copy_bulk<PIECES, false>(base + pipe.stage * INPUT_STAGE_BYTES,
                                 STAGE_K_TILES / PIECES * INPUT_TILE_BYTES, pipe.full(),
                                 [&](int piece) { return input_tiles + (k_tile + piece) * PITCH; });
        __syncwarp();
      }
      if constexpr (Seg::RANK > 0) {
        // Only the block that owns the output tile adds the LoRA update.
        if (scheduler.first_k_tile > 0) return;
        const u8* lora_input =
            (const u8*)lora_of<Seg>(args).input.values + u64(scheduler.token_tile()) * INPUT_TILE_BYTES;
        pipe.wait_empty();
        copy_bulk<1, false>(base + pipe.stage * INPUT_STAGE_BYTES, INPUT_TILE_BYTES, pipe.full(),
                            [&](int) { return lora_input; });
        __syncwarp();
        pipe.advance();
      }
    });
}

// ---- Consumers ----

// Accumulates the product of one K tile, whose columns after the first 16 * STEPS must be zero. With wgmma
// this product may still be in flight on return, but the previous one has finished.
template <int STEPS = 4> DEV void mma_k_tile(float (&acc)[TOKENS / 2], u32* a, u32 input, int lane) {
#if HAS_WGMMA
  UNROLL
  for (int i = 0; i < 4 * STEPS; i++) fence_register(a[i]);
  wgmma_fence();
  UNROLL
  for (int step = 0; step < STEPS; step++) wgmma_rs(acc, a + 4 * step, (input & 0x3ffff) / 16 + 2 * step);
  wgmma_commit();
  wgmma_wait<1>();
#elif RDNA
  const int token = lane_column();
  UNROLL
  for (int step = 0; step < STEPS; step++) {
    const WmmaFragment weights = fragment_from_mma(a + 4 * step, lane_row());
    UNROLL
    for (int first = 0; first < TOKENS; first += 16)
      wmma_tile(acc + first / 2, weights, load_fragment([&](int k_half) {
        return *(const uint4*)(shared_pointer(input + 128 * token + 16 * ((2 * step + k_half) ^ token % 8)) +
                               128 * first);
      }));
    fence_accumulators(acc, TOKENS / 2);
  }
#else
  UNROLL
  for (int half = 0; half < ceil_div(STEPS, 2); half++) {
    UNROLL
    for (int n_tile = 0; n_tile < TOKENS / 8; n_tile++) {
      u32 b[4];
      ldmatrix(b, input + 1024 * n_tile + 128 * (lane % 8) + 16 * ((4 * half + lane / 8) ^ lane % 8));
      mma(acc + 4 * n_tile, a + 8 * half, b[0], b[1]);
      mma(acc + 4 * n_tile, a + 8 * half + 4, b[2], b[3]);
    }
  }
#endif
}

DEV void wait_mma() {
#if HAS_WGMMA
  wgmma_wait<0>();
#else
  __syncwarp();
#endif
}

DEV void consume(const Args& args, TileScheduler scheduler, int live_rows, u32 base,
                 Pipeline<WEIGHT_STAGES> weights, Pipeline<INPUT_STAGES> input, int warp) {
  // The shuffle keeps the value in a register. Otherwise the compiler rereads the special register in the
  // main loop.
  const int lane = RDNA ? threadIdx.x % 32 : __shfl_sync(~0u, threadIdx.x % 32, threadIdx.x % 32);
  // Without this __syncwarp the compiler treats the loop as divergent, and builds the wgmma descriptors in
  // vector registers.
  for (; scheduler.next(); __syncwarp())
    Segments::with_work_tile(scheduler.work_tile(), args.segments,
                             [&](auto segment, const SegmentData& data, int work_tile) {
      using Seg = decltype(segment);
      constexpr int STAGE_K_TILES = INPUT_STAGE_K_TILES<Seg>;

      // ---- Load what the epilogue needs, so that the main loop hides the latency ----

      constexpr int BUSY = BUSY_WARPS<Seg>;
      const int own = BUSY < WARPS ? min(warp, BUSY - 1) : warp, row_tile = work_tile * BUSY + own;
      const u64 row_pair =
          8 * (u64(scheduler.matrix(args)) * Seg::ROW_TILES + min(row_tile, Seg::ROW_TILES - 1)) + lane / 4;
      float2 inverse_scales = ((const float2*)data.inverse_scales)[row_pair];
      const float2 biases = load_biases<Seg>(data, row_pair);
      // The input rows' scales and destinations are spread over the lanes.
      const int first_row = scheduler.token_tile() * TOKENS;
      constexpr bool SCATTERS = ROUTED && !TileEpilogue<Seg, HEADS>::TO_OPERAND;
      float input_scales[ceil_div(TOKENS, 32)];
      int output_rows[ceil_div(TOKENS, 32)];
      UNROLL
      for (int i = 0; i < ceil_div(TOKENS, 32); i++) {
        if (SCALED) input_scales[i] = args.input.scales[first_row + (32 * i + lane) % TOKENS];
        if (SCATTERS) output_rows[i] = args.scatter[first_row + (32 * i + lane) % TOKENS];
      }
      LoraUpdate<TOKENS> lora;
      if constexpr (Seg::RANK > 0)
        lora.template fetch<ceil_div(Seg::RANK, 16)>(lora_of<Seg>(args), data,
                                                     min(row_tile, Seg::ROW_TILES - 1), first_row, lane);

      // ---- Main loop ----

      float acc[TOKENS / 2];
      UNROLL
      for (int i = 0; i < TOKENS / 2; i++) acc[i] = 0, fence_register(acc[i]);

      u32 pending_release = 0;  // the "empty" mbarrier of the input stage that is still being read
      NO_UNROLL
      for (int first = scheduler.first_k_tile; first < scheduler.end_k_tile;
           first += Seg::K_STEP, weights.advance()) {
#if RDNA
        const u64 k_tiles_before =
            (u64(scheduler.matrix(args)) * Seg::ROW_TILES + min(row_tile, Seg::ROW_TILES - 1)) * K_TILES +
            first;
        const typename Seg::Format format(data.tiles + k_tiles_before * Seg::Format::K_TILE_BYTES, lane);
#else
        weights.wait_full();
        const typename Seg::Format format(
            shared_pointer(base + WEIGHTS_OFFSET + weights.stage * WEIGHT_STAGE_BYTES +
                           own * Seg::K_STEP_BYTES),
            lane);
#endif
        UNROLL
        for (int k_tile = 0; k_tile < Seg::K_STEP; k_tile++) {
          u32 a[16];
          format.dequantize(a, k_tile);
          if (k_tile % STAGE_K_TILES == 0) input.wait_full();
          mma_k_tile(acc, a,
                     base + input.stage * INPUT_STAGE_BYTES + k_tile % STAGE_K_TILES * INPUT_TILE_BYTES,
                     lane);
          if (k_tile % STAGE_K_TILES == 0 && (k_tile > 0 || first > scheduler.first_k_tile) && !lane)
            mbarrier_arrive(pending_release);
          if ((k_tile + 1) % STAGE_K_TILES == 0) pending_release = input.empty(), input.advance();
        }
        // After an odd number of K tiles, the next iteration would overwrite registers that wgmma still
        // reads.
        if (Seg::K_STEP % 2) wait_mma();
        if (!RDNA) weights.release();
      }
      wait_mma();
      UNROLL
      for (int i = 0; i < TOKENS / 2; i++) fence_register(acc[i]);
      if (!lane) mbarrier_arrive(pending_release);

      // ---- Stream-K fix-up, then the LoRA update as one more K tile ----

      if (!ROUTED && !stream_k_fixup(args, scheduler, acc, warp, no_hoist(lane))) return;
      if constexpr (Seg::RANK > 0) {
        lora.template rescale<SCALED>(acc, inverse_scales, input_scales);
        UNROLL
        for (int i = 0; i < TOKENS / 2; i++) fence_register(acc[i]);
        input.wait_full();
        mma_k_tile<ceil_div(Seg::RANK, 16)>(acc, lora.weights, base + input.stage * INPUT_STAGE_BYTES, lane);
        wait_mma();
        UNROLL
        for (int i = 0; i < TOKENS / 2; i++) fence_register(acc[i]);
        input.release();
        input.advance();
      }

      // ---- Epilogue ----

      if (row_tile >= Seg::ROW_TILES || own < warp) return;
#if RDNA
      UNROLL
      for (int i = 0; i < TOKENS / 2; i += 8) to_mma_layout(acc + i);
#endif
      const TileEpilogue<Seg, HEADS> output(data, inverse_scales, biases, scheduler.head(), row_tile,
                                            SCATTERS ? 0 : first_row, live_rows - first_row);
      output.template store_tile<TOKENS, SCALED || Seg::RANK, SCATTERS>(acc, input_scales, output_rows,
                                                                        no_hoist(lane));
    });
}

KERNEL(gemm, 1) {
  const u32 base = __shfl_sync(~0u, shared_address(shared_memory), 0);
  const int warp = warp_index();
  const Pipeline<WEIGHT_STAGES> weights{base + BARRIERS_OFFSET};
  const Pipeline<INPUT_STAGES> input{weights.end()};
  weights.init(COPY_ARRIVALS, WARPS);
  input.init(COPY_ARRIVALS, WARPS);
  __syncthreads();
  pdl_launch_dependents();
  // The weight producer starts before the previous kernel has finished (PDL), unless routing selects the
  // weights or training has just written them.
  if (ROUTED || MUTABLE_WEIGHTS || warp != WARPS) pdl_wait(args.timestamp);
  const int live_rows = __shfl_sync(~0u, *args.live_rows, 0);
  const TileScheduler scheduler(ceil_div(live_rows, TOKENS), args.max_splits);

  // The largest tiles need more registers. The producers then form a whole warpgroup, and give up theirs.
  constexpr bool REALLOCATES_REGISTERS = PRODUCER_THREADS == 128;
  if (warp >= WARPS) {
#if HAS_WGMMA
    if (REALLOCATES_REGISTERS) setmaxnreg_dec<40>();
#endif
    if (!RDNA && warp == WARPS) produce_weights(args, scheduler, base, weights);
    else if (RDNA || warp == WARPS + 1) produce_input(args, scheduler, base, input);
    cp_async_wait_all();
  } else {
#if HAS_WGMMA
    if (REALLOCATES_REGISTERS) setmaxnreg_inc<232>();
#endif
    consume(args, scheduler, live_rows, base, weights, input, warp);
  }
}
