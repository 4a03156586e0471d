// Walks the chunks of a span. The grid is (blocks of value columns, heads, spans).
//
// All is transposed: a warp's 16 value columns are the rows of every product, so each result is the next
// product's operand as it stands in registers, and warps never wait for each other. Lane 4g + t has
// columns 2g and 2g + 1. The state stays in f32, and is rounded only where it is a factor.
#include "ring.cuh"
#include "launch.h"
#include "delta_chunks.cuh"

constexpr int WARPS = THREADS / 32;

struct Shared {
  struct {
    Directions directions;
    Couplings couplings;
  } stages[STAGES];
  u64 barriers[2 * STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEV void as_operand(u32* a, const float* sums) {
  UNROLL for (int i = 0; i < 4; i++) a[i] = halves(sums[2 * i], sums[2 * i + 1]);
}

// Calls visit(tile, index of a lane's sum for column 2g, its token). That for column 2g + 1 is two further on.
template <class Visit> DEV void each_token(Visit visit) {
  UNROLL for (int tile = 0; tile < CHUNK_TILES; tile++)
    UNROLL for (int i = 0; i < 4; i++) visit(tile, i / 2 * 4 + i % 2, 16 * tile + i / 2 * 8 + 2 * (threadIdx.x % 4) + i % 2);
}

DEV void feed(const Args& args, Shared& shared, Ring<STAGES> ring, const SpanInfo& span) {
  const int first = first_chunk(span, blockIdx.z), head = blockIdx.y;
  ROLLED for (int chunk = first; chunk < first + ceil_div(span.rows, CHUNK); chunk++, ring.advance()) {
    auto copy = [&](auto& to, const u8* from, int index) {
      copy_bulk<1, false>(shared_address(&to), sizeof to, ring.full(), [&](int) { return from + index * sizeof to; });
    };
    ring.await_empty();
    copy(shared.stages[ring.at].directions, args.directions, chunk * KEY_HEADS + head % KEY_HEADS);
    copy(shared.stages[ring.at].couplings, args.couplings, chunk * gridDim.y + head);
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
  const int lane = threadIdx.x % 32, warp = warp_index();
  if (warp == WARPS) return await_previous_grid(), feed(args, shared, ring, span);

  const int column = blockIdx.y * VALUE_DIM + 16 * (blockIdx.x * WARPS + warp) + lane / 4 * 2;
  // A slot of state is [head][column][key], as in delta_net.cu.
  auto each_state = [&](int slot, auto visit) {
    float* own = args.state + (u64(slot) * gridDim.y * VALUE_DIM + column) * KEY_DIM + 2 * (lane % 4);
    UNROLL for (int k = 0; k < KEY_TILES; k++)
      UNROLL for (int i = 0; i < 4; i++) visit(k, 2 * i, (float2*)(own + i % 2 * KEY_DIM + 16 * k + i / 2 * 8));
  };
  float state[KEY_TILES][8] = {}, values[CHUNK_TILES][8];
  if (span.state_from >= 0)
    each_state(span.state_from, [&](int k, int i, float2* from) {
      const float2 pair = __ldcg(from);
      state[k][i] = pair.x, state[k][i + 1] = pair.y;
    });
  auto fetch_values = [&](int start) {
    each_token([&](int tile, int i, int token) {
      const float2 pair = start + token < span.rows ? __ldcg((const float2*)(args.values.row(span.first_row + start + token) + column)) : float2{};
      values[tile][i] = pair.x, values[tile][i + 2] = pair.y;
    });
  };
  await_previous(args.stamp);
  fetch_values(0);

  ROLLED for (int start = 0; start < span.rows; start += CHUNK, ring.advance()) {
    ring.await_full();
    const Directions& directions = shared.stages[ring.at].directions;
    const Couplings& couplings = shared.stages[ring.at].couplings;
    u32 a[4], b[4];
    float recalled[CHUNK_TILES][8] = {}, out[CHUNK_TILES][8] = {}, updates[CHUNK_TILES][8] = {};
    UNROLL for (int k = 0; k < KEY_TILES; k++) {
      as_operand(a, state[k]);
      UNROLL for (int tile = 0; tile < CHUNK_TILES; tile++) {
        load_tile(b, directions.keys[tile][k]), times_rows(recalled[tile], a, b);
        load_tile(b, directions.queries[tile][k]), times_rows(out[tile], a, b);
      }
    }
    each_token([&](int tile, int i, int token) {
      const float decay = couplings.since_start[token];
      UNROLL for (int at = i; at < i + 4; at += 2) recalled[tile][at] = values[tile][at] - decay * recalled[tile][at], out[tile][at] *= decay;
    });
    fetch_values(start + CHUNK);

    UNROLL for (int earlier = 0; earlier < CHUNK_TILES; earlier++) {
      as_operand(a, recalled[earlier]);
      UNROLL for (int tile = earlier; tile < CHUNK_TILES; tile++)
        load_tile_transposed(b, couplings.solution[triangle(tile, earlier)]), times_columns(updates[tile], a, b);
    }
    UNROLL for (int earlier = 0; earlier < CHUNK_TILES; earlier++) {
      as_operand(a, updates[earlier]);
      UNROLL for (int tile = earlier; tile < CHUNK_TILES; tile++) load_tile(b, couplings.readings[triangle(tile, earlier)]), times_rows(out[tile], a, b);
    }

    const float decay = couplings.since_start[CHUNK - 1];
    UNROLL for (int i = 0; i < 8 * KEY_TILES; i++) state[i / 8][i % 8] *= decay;
    each_token([&](int tile, int i, int token) {
      updates[tile][i] *= couplings.until_end[token], updates[tile][i + 2] *= couplings.until_end[token];
      if (start + token < span.rows) *(float2*)(args.out.row(span.first_row + start + token) + column) = {out[tile][i], out[tile][i + 2]};
    });
    UNROLL for (int tile = 0; tile < CHUNK_TILES; tile++) {
      as_operand(a, updates[tile]);
      UNROLL for (int k = 0; k < KEY_TILES; k++) load_tile_transposed(b, directions.keys[tile][k]), times_columns(state[k], a, b);
      UNROLL for (int k = 0; k < KEY_TILES; k++) load_tile_transposed(b, directions.key_rests[tile][k]), times_columns(state[k], a, b);
    }
    UNROLL for (int k = 0; k < KEY_TILES; k++) pin(state[k][0]);
    __syncwarp();
    ring.release();
  }
  each_state(span.state_to, [&](int k, int i, float2* to) { *to = {state[k][i], state[k][i + 1]}; });
}
