// Walks the chunks of a span. The grid is (blocks of value columns, heads, spans).
//
// All is transposed: a warp's 16 value columns are the rows of every product, so each result is the next
// product's operand as it stands in registers, and warps never wait for each other. A lane's
// columns are neighbours. The state stays in f32, and is rounded only where it is a factor.
#include "common/pipeline.cuh"
#include "common/accumulator.cuh"
#include "launch.h"
#include "recurrent/delta_chunks.cuh"

constexpr int WARPS = THREADS / 32, LANE_COLUMNS = TileSums::ROWS;

struct Shared {
  struct {
    Directions directions;
    Couplings couplings;
  } stages[STAGES];
  u64 barriers[2 * STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A tile of sums as the factor `a` of further products:
//   times_transposed   sums[16 x 16] += a * tile'
//   times              sums[16 x 16] += a * tile
// And the lane's columns of a token in memory, whose sums lie two apart.
#if RDNA
struct Rounded {
  Factor a;
  const u32 own = unhoisted(given_column());
  DEV explicit Rounded(const float* sums) : a(factor_of_sums(sums)) {}
  DEV void times_transposed(float* sums, const Tile& tile) const {
    multiply_tile(sums, a, factor_from([&](int eight) { return tile.rows[own / 8][eight][own % 8]; }));
  }
  DEV void times(float* sums, const Tile& tile) const {
    multiply_tile(sums, a, factor_from([&](int eight) {
      const u16* column = (const u16*)tile.rows[eight][own / 8] + own % 8;
      auto pair = [&](int row) { return column[8 * row] | u32(column[8 * row + 8]) << 16; };
      return uint4{pair(0), pair(2), pair(4), pair(6)};
    }));
    settle(sums, 8);
  }
};
using Columns = float;
DEV void spread(float* sums, float column) { sums[0] = column; }
DEV float gathered(const float* sums) { return sums[0]; }
#else
struct Rounded {
  u32 a[4];
  DEV explicit Rounded(const float* sums) {
    UNROLL for (int i = 0; i < 4; i++) a[i] = halves(sums[2 * i], sums[2 * i + 1]);
  }
  DEV void times_transposed(float* sums, const Tile& tile) const {
    u32 b[4];
    load_tile(b, tile), times_rows(sums, a, b);
  }
  DEV void times(float* sums, const Tile& tile) const {
    u32 b[4];
    load_matrices_transposed(b, shared_address(&tile) + threadIdx.x % 32 * 16), mma16(sums, a, b[0], b[2], b[1], b[3]);
  }
};
using Columns = float2;
DEV void spread(float* sums, float2 columns) { sums[0] = columns.x, sums[2] = columns.y; }
DEV float2 gathered(const float* sums) { return {sums[0], sums[2]}; }
#endif

// Calls visit(tile, index of a lane's sum for its first column, its token).
template <class Visit> DEV void each_token(Visit visit) {
  const u32 first = unhoisted(TileSums::first_column());
  UNROLL for (int tile = 0; tile < CHUNK_TILES; tile++)
    UNROLL for (int n = 0; n < 8 / LANE_COLUMNS; n++) {
      const int i = TileSums::index(0, n);
      visit(tile, i, 16 * tile + TileSums::column(i) + first);
    }
}

DEV void feed(const Args& args, Shared& shared, Ring<STAGES> ring, const SpanInfo& span) {
  const int first = first_chunk(span, blockIdx.z), head = blockIdx.y;
  ROLLED for (int chunk = first; chunk < first + ceil_div(span.rows, CHUNK); chunk++, ring.advance()) {
    auto copy = [&](auto& to, const u8* from, int index) {
      copy_bulk<1, false>(shared_address(&to), sizeof to, ring.full(), [&](int) { return from + index * sizeof to; });
    };
    ring.await_empty();
    copy(shared.stages[ring.at].directions, args.qk_tiles, chunk * KEY_HEADS + head % KEY_HEADS);
    copy(shared.stages[ring.at].couplings, args.chunk_matrices, chunk * gridDim.y + head);
    __syncwarp();
  }
  await_own_copies();
}

KERNEL(delta_scan, 1) {
  launch_next();
  const SpanInfo span = args.spans[blockIdx.z];
  if (!span.rows) return;
  Shared& shared = *(Shared*)shared_memory;
  Ring<STAGES> ring{shared_address(shared.barriers)};
  ring.init(2 * COPY_ARRIVALS, WARPS);
  __syncthreads();
  const int warp = warp_index();
  if (warp == WARPS) return await_previous_grid(), feed(args, shared, ring, span);

  const int column = blockIdx.y * VALUE_DIM + 16 * (blockIdx.x * WARPS + warp) + TileSums::row(0) * LANE_COLUMNS;
  // A slot of state is [head][column][key], as in delta_net.cu.
  auto each_state = [&](int slot, auto visit) {
    float* own = args.state + (u64(slot) * gridDim.y * VALUE_DIM + column) * KEY_DIM + TileSums::first_column();
    UNROLL for (int k = 0; k < KEY_TILES; k++)
      UNROLL for (int i = 0; i < 4; i++) visit(k, 2 * i, (float2*)(own + TileSums::r_of(2 * i) * KEY_DIM + 16 * k + TileSums::column(2 * i)));
  };
  float state[KEY_TILES][8] = {}, values[CHUNK_TILES][8];
  if (span.state_from >= 0)
    each_state(span.state_from, [&](int k, int i, float2* from) {
      const float2 pair = __ldcg(from);
      state[k][i] = pair.x, state[k][i + 1] = pair.y;
    });
  auto fetch_values = [&](int start) {
    each_token([&](int tile, int i, int token) {
      spread(values[tile] + i, start + token < span.rows ? __ldcg((const Columns*)(args.values.row(span.first_row + start + token) + column)) : Columns{});
    });
  };
  pdl_wait(args.timestamp);
  // Values are fetched a chunk ahead, but for RDNA, which has no registers to spare.
  if (!RDNA) fetch_values(0);

  ROLLED for (int start = 0; start < span.rows; start += CHUNK, ring.advance()) {
    ring.await_full();
    const Directions& directions = shared.stages[ring.at].directions;
    const Couplings& couplings = shared.stages[ring.at].couplings;
    float recalled[CHUNK_TILES][8] = {}, out[CHUNK_TILES][8] = {}, updates[CHUNK_TILES][8] = {};
    UNROLL for (int k = 0; k < KEY_TILES; k++) {
      const Rounded rounded(state[k]);
      UNROLL for (int tile = 0; tile < CHUNK_TILES; tile++) {
        rounded.times_transposed(recalled[tile], directions.keys[tile][k]);
        rounded.times_transposed(out[tile], directions.queries[tile][k]);
        settle(recalled[tile], 8), settle(out[tile], 8);
      }
    }
    if (RDNA) fetch_values(start);
    each_token([&](int tile, int i, int token) {
      const float decay = couplings.since_start[token];
      UNROLL for (int at = i; at < i + 2 * LANE_COLUMNS; at += 2) recalled[tile][at] = values[tile][at] - decay * recalled[tile][at], out[tile][at] *= decay;
    });
    if (!RDNA) fetch_values(start + CHUNK);

    UNROLL for (int earlier = 0; earlier < CHUNK_TILES; earlier++) {
      const Rounded rounded(recalled[earlier]);
      UNROLL for (int tile = earlier; tile < CHUNK_TILES; tile++) rounded.times(updates[tile], couplings.solution[triangle(tile, earlier)]);
    }
    UNROLL for (int earlier = 0; earlier < CHUNK_TILES; earlier++) {
      const Rounded rounded(updates[earlier]);
      UNROLL for (int tile = earlier; tile < CHUNK_TILES; tile++) rounded.times_transposed(out[tile], couplings.readings[triangle(tile, earlier)]);
      settle(out[earlier], 8);
    }

    const float decay = couplings.since_start[CHUNK - 1];
    UNROLL for (int i = 0; i < 8 * KEY_TILES; i++) state[i / 8][i % 8] *= decay;
    each_token([&](int tile, int i, int token) {
      UNROLL for (int at = i; at < i + 2 * LANE_COLUMNS; at += 2) updates[tile][at] *= couplings.until_end[token];
      if (start + token < span.rows) *(Columns*)(args.out.row(span.first_row + start + token) + column) = gathered(out[tile] + i);
    });
    UNROLL for (int tile = 0; tile < CHUNK_TILES; tile++) {
      const Rounded rounded(updates[tile]);
      UNROLL for (int k = 0; k < KEY_TILES; k++) rounded.times(state[k], directions.keys[tile][k]);
      UNROLL for (int k = 0; k < KEY_TILES; k++) rounded.times(state[k], directions.key_rests[tile][k]);
    }
    UNROLL for (int k = 0; k < KEY_TILES; k++) pin(state[k][0]);
    __syncwarp();
    ring.release();
  }
  each_state(span.state_to, [&](int k, int i, float2* to) { *to = {state[k][i], state[k][i + 1]}; });
}
