// Flash attention for the rows of a span on warpgroup products: Hopper's twin of attention_prefill_mma.cu.
//
// The grid is persistent. A warpgroup of helpers gathers queries, keys and values from their pages into
// swizzled panels of 64 columns. Each of the two other warpgroups has 64 queries, or half of the
// columns of wide values, and computes a tile's softmax while its products with the previous tile run.
#include "common/pipeline.cuh"
#include "launch.h"
#include "attention/prefill.cuh"

constexpr int WARPS = THREADS / 32, QUERIES = 128 / COLUMN_BLOCKS, PANEL_BYTES = 128 * KEYS;
constexpr int KEY_BYTES = 2 * KEYS * KEY_DIM, VALUE_BYTES = 2 * KEYS * VALUE_DIM;
// Latent values are the start of the keys, whose stages they then share.
constexpr int KEYS_AT = 2 * QUERIES * KEY_DIM, VALUES_AT = KEYS_AT + (LATENT ? 0 : KEY_STAGES * KEY_BYTES);
constexpr int VALUE_PITCH = LATENT ? KEY_BYTES : VALUE_BYTES, BARRIERS_AT = VALUES_AT + VALUE_STAGES * VALUE_PITCH;
static_assert(BARRIERS_AT + 16 * (2 + KEY_STAGES + VALUE_STAGES) <= SHARED_BYTES && (!LATENT || KEY_STAGES == VALUE_STAGES));

struct Rings {
  Ring<1> queries;
  Ring<KEY_STAGES> keys;
  Ring<VALUE_STAGES> values;
  u32 turns;
  DEV explicit Rings(u32 barriers)
      : queries{barriers}, keys{queries.end()}, values{LATENT ? keys.barriers : keys.end()}, turns(values.end()) {}
};

// Tiles come longest first, and go out to the blocks back and forth, which evens out their loads.
template <class Visit> DEV void each_tile(const Args& args, Visit visit) {
  for (int round = 0;; round++, __syncwarp()) {
    const int item = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const QueryTile<QUERIES> tile(args, item / KV_HEADS);
    if (!__shfl_sync(~0u, tile.exists, 0)) return;
    visit(tile, item % KV_HEADS);
  }
}

// Fills a stage with Q8_0 keys or values, which pass through the helpers' few registers.
template <bool VALUES, class Stages, class Seen> DEV void widen_stage(const Args& args, Stages& ring, u32 stage, const u32* pages, int kv_head, Seen seen) {
  constexpr int PANELS = (VALUES ? VALUE_DIM : KEY_DIM) / 64;
  const int row = threadIdx.x % 128 / 8, column = threadIdx.x % 8 * 8;
  ring.await_empty();
  widen_each<KEYS / PAGE_TOKENS * PANELS, 8>(
      [&](int i) { return quants_of<VALUES>(entries_of(args, pages[i / PANELS], kv_head), row, i % PANELS * 64 + column, seen(i / PANELS)); },
      [&](int i, uint4 eight) { *(uint4*)shared_pointer(stage + i % PANELS * PANEL_BYTES + 128 * PAGE_TOKENS * (i / PANELS)) = eight; });
  publish_shared();
  arrive(ring.full());
  ring.advance();
}

DEV void feed(const Args& args, u32 base, Rings rings) {
  // A thread copies the same 16 bytes of each panel of every sixteenth row.
  const int row = threadIdx.x % 128 / 8, column = threadIdx.x % 8 * 8;
  base += 128 * row + (2 * column ^ row % 8 * 16);
  each_tile(args, [&](const QueryTile<QUERIES>& tile, int kv_head) {
    const int first = tile.first_key(args), last = tile.last_key(), begin = first / KEYS * KEYS;
    ROLLED for (int start = begin; start <= last; start += KEYS) {
      u32 pages[KEYS / PAGE_TOKENS];
      UNROLL for (int i = 0; i < KEYS / PAGE_TOKENS; i++) pages[i] = args.pages.page(tile.span.table, min(max(start + PAGE_TOKENS * i, first), last));
      // Entries out of sight may hold anything, so they become zeros.
      auto seen = [&](int page) { return u32(start + PAGE_TOKENS * page + row - first) <= u32(last - first); };
      auto gather = [&](auto& ring, u32 stage, int at, int panels) {
        ring.await_empty();
        UNROLL for (int i = 0; i < KEYS / PAGE_TOKENS; i++) {
          const u16* entry = entries_of(args, pages[i], kv_head) + row * ENTRY + at + column;
          UNROLL for (int panel = 0; panel < panels; panel++) copy16(stage + panel * PANEL_BYTES + 128 * PAGE_TOKENS * i, entry + 64 * panel, seen(i));
        }
        arrive_after_own_copies(ring.full());
        ring.advance();
      };
      const u32 key_stage = base + KEYS_AT + rings.keys.at * KEY_BYTES;
      if constexpr (Q8_KEYS) widen_stage<false>(args, rings.keys, key_stage, pages, kv_head, seen);
      else gather(rings.keys, key_stage, 0, KEY_DIM / 64);
      if (start == begin) {
        rings.queries.await_empty();
        ROLLED for (int within = 0; within < QUERIES; within += 16) {
          const u16* query = tile.query(args, kv_head, within + row) + column;
          UNROLL for (int panel = 0; panel < KEY_DIM / 64; panel++) copy16(base + 128 * (panel * QUERIES + within), query + 64 * panel);
        }
        arrive_after_own_copies(rings.queries.full());
        rings.queries.advance();
      }
      const u32 value_stage = base + VALUES_AT + rings.values.at * VALUE_BYTES;
      if constexpr (!LATENT && Q8_VALUES) widen_stage<true>(args, rings.values, value_stage, pages, kv_head, seen);
      else if (!LATENT) gather(rings.values, value_stage, VALUE_AT, VALUE_DIM / 64);
    }
  });
  await_own_copies();
}

template <int N> DEV void pin_all(float (&values)[N]) {
  UNROLL for (int i = 0; i < N; i++) pin(values[i]);
}

DEV void attend(const Args& args, u32 base, Rings rings, int warp) {
  const int group = warp / 4, first_column = group % COLUMN_BLOCKS * COLUMNS, group_query = group / COLUMN_BLOCKS * 64;
  const int warp_query = group_query + warp % 4 * 16;
  const u32 base16 = (base & 0x3ffff) / 16;
  // The warpgroups start their products in turn, so that one's softmax meets the other's products.
  u32 turn = group ^ 1;
  auto take_turn = [&] { await(rings.turns + 8 * group, turn), turn ^= 1; };
  auto pass_turn = [&] { if (threadIdx.x % 32 == 0) arrive(rings.turns + 8 * (group ^ 1)); };

  each_tile(args, [&](const QueryTile<QUERIES>& tile, int kv_head) {
    const int begin = __shfl_sync(~0u, tile.first_key(args) / KEYS * KEYS, 0), last = __shfl_sync(~0u, tile.last_key(), 0);
    RunningSoftmax<KEYS, COLUMNS> softmax(args, tile, warp_query);
    float scores[KEYS / 2];
    u32 weights[KEYS / 4];
    auto start_scores = [&] {
      rings.keys.await_full();
      publish_shared();
      wgmma_begin();
      const u32 queries = base16 + 8 * group_query, keys = base16 + (KEYS_AT + rings.keys.at * KEY_BYTES) / 16;
      UNROLL for (int k = 0; k < KEY_DIM / 16; k++)
        wgmma_shared(scores, queries + k / 4 * 8 * QUERIES + k % 4 * 2, keys + k / 4 * (PANEL_BYTES / 16) + k % 4 * 2, k > 0);
      wgmma_commit();
    };
    auto finish_scores = [&](int start) {
      pin_all(scores);
      if (!LATENT) rings.keys.release();
      rings.keys.advance();
      if (start + KEYS > last) rings.queries.release();
      softmax.weigh(args, scores, start);
    };
    auto start_sums = [&] {
      if (!LATENT) rings.values.await_full(), publish_shared();
      wgmma_begin();
      const u32 values = base16 + (VALUES_AT + rings.values.at * VALUE_PITCH + first_column / 64 * PANEL_BYTES) / 16;
      UNROLL for (int k = 0; k < KEYS / 16; k++) wgmma<PANEL_BYTES>(softmax.sums, weights + 4 * k, values + 128 * k);
      wgmma_commit();
    };
    auto finish_sums = [&] {
      wgmma_await<0>();
      pin_all(softmax.sums);
      rings.values.release();
      rings.values.advance();
    };
    auto round_weights = [&] {
      UNROLL for (int i = 0; i < KEYS / 4; i++) weights[i] = halves(scores[2 * i], scores[2 * i + 1]), pin(weights[i]);
      pin_all(softmax.sums);
    };

    rings.queries.await_full();
    start_scores();
    wgmma_await<0>();
    finish_scores(begin);
    round_weights();
    ROLLED for (int start = begin + KEYS; start <= last; start += KEYS) {
      take_turn();
      start_scores();
      start_sums();
      pass_turn();
      wgmma_await<1>();
      finish_scores(start);
      finish_sums();
      softmax.fade_sums();
      round_weights();
    }
    start_sums();
    finish_sums();
    rings.queries.advance();
    softmax.store(args, tile, kv_head, warp_query, first_column);
  });
}

KERNEL(attention_prefill_wgmma, 1) {
  const u32 base = __shfl_sync(~0u, shared_address(shared_memory), 0);
  const int warp = warp_index();
  const Rings rings(base + BARRIERS_AT);
  rings.queries.init(PRODUCER_THREADS, WARPS);
  rings.keys.init(PRODUCER_THREADS, WARPS);
  if (!LATENT) rings.values.init(PRODUCER_THREADS, WARPS);
  if (threadIdx.x < 2) init_barrier(rings.turns + 8 * threadIdx.x, 4);
  __syncthreads();
  launch_next();
  pdl_wait(args.timestamp);
  if (warp >= WARPS) {
    keep_registers<56>();
    feed(args, base, rings);
  } else {
    claim_registers<224>();
    attend(args, base, rings, warp);
  }
}
