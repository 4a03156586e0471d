// Prefill attention on wgmma, in the manner of FlashAttention-3. It computes the same as
// attention_prefill_mma.cu, on Hopper.
//
// Grid:  persistent, at most one block per SM (prefill_scheduler.cuh).
// Warps: one producer warpgroup gathers Q, and K and V from their pages, into swizzled panels of 64 columns
//        with cp.async. Each of two consumer warpgroups computes 64 queries. When values are wide they share
//        their queries, and each takes half of the columns of Q K^T and of P V. A consumer overlaps a tile's
//        softmax with the previous tile's P V product.
// From AttentionConfig: those of attention.cuh, KEYS (keys per tile), KEY_STAGES and VALUE_STAGES.
#include "common/pipeline.cuh"
#include "launch.h"
#include "attention/prefill_scheduler.cuh"

constexpr int WARPS = THREADS / 32, QUERIES = 128 / COLUMN_BLOCKS, PANEL_BYTES = 128 * KEYS;
// A head may end halfway through a panel, whose rest is then zeros.
constexpr int KEY_PANELS = ceil_div(KEY_DIM, 64), VALUE_PANELS = ceil_div(VALUE_DIM, 64);
constexpr int KEY_BYTES = KEY_PANELS * PANEL_BYTES, VALUE_BYTES = VALUE_PANELS * PANEL_BYTES;
// With MLA a value is the start of its key, so values use the keys' pipeline stages.
constexpr int KEYS_OFFSET = 128 * QUERIES * KEY_PANELS;
constexpr int VALUES_OFFSET = KEYS_OFFSET + (LATENT ? 0 : KEY_STAGES * KEY_BYTES);
constexpr int VALUE_PITCH = LATENT ? KEY_BYTES : VALUE_BYTES;
constexpr bool SHARES_QUERIES = COLUMN_BLOCKS > 1;
// A warpgroup's MMA steps of Q K^T. Wide values leave room for few keys, so that reading Q would take longer
// than multiplying it. The last steps therefore keep Q in registers.
constexpr int QK_STEPS = KEY_DIM / 16 / COLUMN_BLOCKS;
constexpr int REGISTER_STEPS = SHARES_QUERIES && KEYS == 32 ? const_min(QK_STEPS - 1, 10) : 0;
constexpr int SHARED_STEPS = QK_STEPS - REGISTER_STEPS;
constexpr int SCORES_OFFSET = VALUES_OFFSET + VALUE_STAGES * VALUE_PITCH;
constexpr int BARRIERS_OFFSET = SCORES_OFFSET + (SHARES_QUERIES ? 2 * THREADS * KEYS / 2 * 4 : 0);
static_assert(BARRIERS_OFFSET + 16 * (2 + KEY_STAGES + VALUE_STAGES) <= SHARED_BYTES &&
              (!LATENT || KEY_STAGES == VALUE_STAGES));

struct Pipelines {
  Pipeline<1> queries;
  Pipeline<KEY_STAGES> keys;
  Pipeline<VALUE_STAGES> values;
  u32 ping_pong;  // two mbarriers, one for each consumer warpgroup
  DEV explicit Pipelines(u32 barriers)
      : queries{barriers},
        keys{queries.end()},
        values{LATENT ? keys.barriers : keys.end()},
        ping_pong(values.end()) {}
};

// Fills a stage with quantized keys or values, dequantizing them in the producers' few registers.
template <bool VALUES, class Pipe, class Visible>
DEV void load_quant_stage(const Args& args, Pipe& pipe, u32 stage, const u32* pages, int kv_head,
                          Visible visible) {
  constexpr int PANELS = (VALUES ? VALUE_DIM : KEY_DIM) / 64;
  const int row = threadIdx.x % 128 / 8, column = threadIdx.x % 8 * 8;
  pipe.wait_empty();
  dequantize_each<KEYS / PAGE_TOKENS * PANELS, 8>([&](int i) {
    return load_quants<VALUES>(kv_page(args, pages[i / PANELS], kv_head), row, i % PANELS * 64 + column,
                               visible(i / PANELS));
  }, [&](int i, uint4 vec) {
    *(uint4*)shared_pointer(stage + i % PANELS * PANEL_BYTES + 128 * PAGE_TOKENS * (i / PANELS)) = vec;
  });
  fence_proxy_async();
  mbarrier_arrive(pipe.full());
  pipe.advance();
}

// The producer warpgroup.
DEV void produce(const Args& args, u32 base, Pipelines pipes, int items) {
  // A thread copies the same 16 bytes of each panel of every sixteenth row.
  const int row = threadIdx.x % 128 / 8, column = threadIdx.x % 8 * 8;
  base += 128 * row + (2 * column ^ row % 8 * 16);
  auto is_within = [&](int panel, int dim) { return 64 * panel + 64 <= dim || 64 * panel + column < dim; };
  for_each_tile<QUERIES>(args, items, [&](const QueryTile<QUERIES>& tile, int kv_head, const KvSplit& split) {
    const int first = tile.first_key(args), last = split.last, begin = split.begin;
    NO_UNROLL
    for (int start = begin; start <= last; start += KEYS) {
      u32 pages[KEYS / PAGE_TOKENS];
      UNROLL
      for (int i = 0; i < KEYS / PAGE_TOKENS; i++)
        pages[i] = args.pages.page(tile.span.table, min(max(start + PAGE_TOKENS * i, first), last));
      // Masked entries may hold anything, including NaN, so they are replaced by zeros.
      auto visible = [&](int page) {
        return u32(start + PAGE_TOKENS * page + row - first) <= u32(last - first);
      };
      auto load_stage = [&](auto& pipe, u32 stage, int offset, int dim) {
        pipe.wait_empty();
        UNROLL
        for (int i = 0; i < KEYS / PAGE_TOKENS; i++) {
          const u16* entry = kv_page(args, pages[i], kv_head) + row * ENTRY + offset + column;
          UNROLL
          for (int panel = 0; panel < ceil_div(dim, 64); panel++)
            cp_async_16(stage + panel * PANEL_BYTES + 128 * PAGE_TOKENS * i, entry + 64 * panel,
                        visible(i) && is_within(panel, dim));
        }
        cp_async_mbarrier_arrive(pipe.full());
        pipe.advance();
      };
      const u32 key_stage = base + KEYS_OFFSET + pipes.keys.stage * KEY_BYTES;
      if constexpr (QUANT_KEYS) load_quant_stage<false>(args, pipes.keys, key_stage, pages, kv_head, visible);
      else load_stage(pipes.keys, key_stage, 0, KEY_DIM);
      if (start == begin) {
        pipes.queries.wait_empty();
        NO_UNROLL
        for (int within = 0; within < QUERIES; within += 16) {
          const u16* query = tile.query(args, kv_head, within + row) + column;
          UNROLL
          for (int panel = 0; panel < KEY_PANELS; panel++)
            cp_async_16(base + 128 * (panel * QUERIES + within), query + 64 * panel,
                        is_within(panel, KEY_DIM));
        }
        cp_async_mbarrier_arrive(pipes.queries.full());
        pipes.queries.advance();
      }
      const u32 value_stage = base + VALUES_OFFSET + pipes.values.stage * VALUE_BYTES;
      if constexpr (!LATENT && QUANT_VALUES)
        load_quant_stage<true>(args, pipes.values, value_stage, pages, kv_head, visible);
      else if (!LATENT) load_stage(pipes.values, value_stage, VALUE_OFFSET, VALUE_DIM);
    }
  });
  cp_async_wait_all();
}

template <int N> DEV void fence_registers(float (&values)[N]) {
  UNROLL
  for (int i = 0; i < N; i++) fence_register(values[i]);
}

// Adds the other warpgroup's partial dot products. Two buffers take turns, so one barrier is enough.
DEV void add_other_half(float* scores, u32 buffers, int buffer) {
  float4* vectors = (float4*)shared_pointer(buffers) + buffer * THREADS * KEYS / 8;
  UNROLL
  for (int i = 0; i < KEYS / 8; i++)
    vectors[i * THREADS + threadIdx.x] = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2],
                                          scores[4 * i + 3]};
  sync_consumers();
  UNROLL
  for (int i = 0; i < KEYS / 8; i++) {
    const float4 other = vectors[i * THREADS + (threadIdx.x ^ 128)];
    scores[4 * i] += other.x, scores[4 * i + 1] += other.y, scores[4 * i + 2] += other.z,
        scores[4 * i + 3] += other.w;
  }
}

// A consumer warpgroup.
DEV void consume(const Args& args, u32 base, Pipelines pipes, int items, int warp) {
  const int warpgroup = warp / 4;
  const int first_column = warpgroup % COLUMN_BLOCKS * COLUMNS;
  const int warpgroup_query = warpgroup / COLUMN_BLOCKS * 64;
  const int warp_query = warpgroup_query + warp % 4 * 16;
  const u32 base16 = (base & 0x3ffff) / 16;
  // Ping-pong scheduling: the warpgroups issue their MMAs alternately, so that one's softmax overlaps the
  // other's MMAs. Warpgroups that share their queries run in step instead.
  u32 phase = warpgroup ^ 1;
  auto ping_pong_wait = [&] {
    if (!SHARES_QUERIES) mbarrier_wait(pipes.ping_pong + 8 * warpgroup, phase), phase ^= 1;
  };
  auto ping_pong_signal = [&] {
    if (!SHARES_QUERIES && threadIdx.x % 32 == 0) mbarrier_arrive(pipes.ping_pong + 8 * (warpgroup ^ 1));
  };
  int buffer = 0;

  for_each_tile<QUERIES>(args, items, [&](const QueryTile<QUERIES>& tile, int kv_head, const KvSplit& split) {
    const int begin = split.begin, last = split.last;
    OnlineSoftmax<KEYS, COLUMNS> softmax(args, tile, kv_head, warp_query);
    float scores[KEYS / 2];
    u32 probs[KEYS / 4], query_fragments[REGISTER_STEPS + !REGISTER_STEPS][4];
    auto issue_qk = [&] {
      pipes.keys.wait_full();
      fence_proxy_async();
      wgmma_fence();
      const u32 first_step = base16 + warpgroup % COLUMN_BLOCKS * 2;
      const u32 queries = first_step + 8 * warpgroup_query;
      const u32 keys = first_step + (KEYS_OFFSET + pipes.keys.stage * KEY_BYTES) / 16;
      UNROLL
      for (int step = 0; step < QK_STEPS; step++) {
        const int k = step * COLUMN_BLOCKS;
        const u32 b = keys + k / 4 * (PANEL_BYTES / 16) + k % 4 * 2;
        if (step < SHARED_STEPS) wgmma_ss(scores, queries + k / 4 * 8 * QUERIES + k % 4 * 2, b, step > 0);
        else wgmma_rs(scores, query_fragments[step - SHARED_STEPS], b);
      }
      wgmma_commit();
    };
    auto finish_qk = [&](int start) {
      fence_registers(scores);
      if (!LATENT) pipes.keys.release();
      pipes.keys.advance();
      if (start + KEYS > last) pipes.queries.release();
      if (SHARES_QUERIES) add_other_half(scores, base + SCORES_OFFSET, buffer ^= 1);
      softmax.update(args, scores, start);
    };
    auto issue_pv = [&] {
      if (!LATENT) pipes.values.wait_full(), fence_proxy_async();
      wgmma_fence();
      const u32 values =
          base16 + (VALUES_OFFSET + pipes.values.stage * VALUE_PITCH + first_column / 64 * PANEL_BYTES) / 16;
      UNROLL
      for (int k = 0; k < KEYS / 16; k++) wgmma_rs<PANEL_BYTES>(softmax.acc, probs + 4 * k, values + 128 * k);
      wgmma_commit();
    };
    auto finish_pv = [&] {
      wgmma_wait<0>();
      fence_registers(softmax.acc);
      pipes.values.release();
      pipes.values.advance();
    };
    auto round_probs = [&] {
      UNROLL
      for (int i = 0; i < KEYS / 4; i++)
        probs[i] = pack_half2(scores[2 * i], scores[2 * i + 1]), fence_register(probs[i]);
      fence_registers(softmax.acc);
    };

    // ---- The first KV tile: S = Q K^T and its softmax ----

    pipes.queries.wait_full();
    UNROLL
    for (int i = 0; i < REGISTER_STEPS; i++) {
      const int k = (SHARED_STEPS + i) * COLUMN_BLOCKS + warpgroup, lane = threadIdx.x % 32;
      const int unit = (k % 4 * 2 + lane / 16) ^ lane % 8;
      ldmatrix(query_fragments[i], base + 128 * (k / 4 * QUERIES + warp_query + lane % 16) + 16 * unit);
    }
    issue_qk();
    wgmma_wait<0>();
    finish_qk(begin);
    round_probs();

    // ---- Main loop: this tile's Q K^T and softmax overlap the previous tile's O += P V ----

    NO_UNROLL
    for (int start = begin + KEYS; start <= last; start += KEYS) {
      ping_pong_wait();
      issue_qk();
      issue_pv();
      ping_pong_signal();
      wgmma_wait<1>();
      finish_qk(start);
      finish_pv();
      // Deep into a context the maxima seldom change, and no other warpgroup would hide this work.
      if (!SHARES_QUERIES || softmax.needs_rescale()) softmax.rescale_output();
      round_probs();
    }

    // ---- The last P V, and the epilogue ----

    issue_pv();
    finish_pv();
    pipes.queries.advance();
    if (split.count == 1 || merge_splits(args, softmax, split))
      softmax.store(args, tile, kv_head, warp_query, first_column);
  });
}

KERNEL(attention_prefill_wgmma, 1) {
  const u32 base = __shfl_sync(~0u, shared_address(shared_memory), 0);
  const int warp = warp_index();
  const Pipelines pipes(base + BARRIERS_OFFSET);
  pipes.queries.init(PRODUCER_THREADS, WARPS);
  pipes.keys.init(PRODUCER_THREADS, WARPS);
  if (!LATENT) pipes.values.init(PRODUCER_THREADS, WARPS);
  if (threadIdx.x < 2) mbarrier_init(pipes.ping_pong + 8 * threadIdx.x, 4);
  __syncthreads();
  pdl_launch_dependents();
  const int items = count_tiles<QUERIES>(args);
  pdl_wait(args.timestamp);
  // Warp specialization: the producers give up registers to the consumers.
  if (warp >= WARPS) {
    setmaxnreg_dec<56>();
    produce(args, base, pipes, items);
  } else {
    setmaxnreg_inc<224>();
    consume(args, base, pipes, items, warp);
  }
}
