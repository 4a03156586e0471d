// The part of the chunked gated delta rule that needs no state. The grid is (value heads, chunks).
#include "common/common.cuh"
#include "launch.h"
#include "recurrent/delta_chunks.cuh"

static_assert(THREADS == 32 * CHUNK_TILES);

struct Shared {
  union {
    Tile rounded[2][CHUNK_TILES][KEY_TILES];  // keys, then queries
    float system[CHUNK][CHUNK + 4];  // The matrix to invert, transposed. The padding spreads it over the banks.
  };
  float log_decays[CHUNK], betas[CHUNK];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Rounds a warp's 16 rows of one head into `tiles`. Those from `count` on are zeros. The other two may be null.
DEV void round_rows(Tile* tiles, Tile* copy, Tile* rests, const F32Rows& from, int first_row, int count, int first_column) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float4 quads[KEY_TILES][2];
  UNROLL for (int i = 0; i < 2 * KEY_TILES; i++) {
    const int row = i % 2 * 8 + g;
    quads[i / 2][i % 2] = row < count ? __ldcg((const float4*)(from.row(first_row + row) + first_column + i / 2 * 16) + t) : float4{};
  }
  UNROLL for (int i = 0; i < 2 * KEY_TILES; i++) {
    auto place = [&](Tile* among) -> uint2& { return ((uint2*)&among[i / 2].rows[i % 2][t / 2][g])[t % 2]; };
    const float4 x = quads[i / 2][i % 2];
    const uint2 near = {halves(x.x, x.y), halves(x.z, x.w)};
    place(tiles) = near;
    if (copy) place(copy) = near;
    if (rests) place(rests) = {halves(x.x - widen(near.x), x.y - widen(near.x, 1)), halves(x.z - widen(near.y), x.w - widen(near.y, 1))};
  }
}

// For one warp. Rows from `count` on neither decay nor write.
DEV void sum_gates(const Args& args, Shared& shared, Couplings& out, int first_row, int count) {
  // Any lower, nothing of the state is left either, but the running sum would lose its precision.
  constexpr float FLOOR = -30;
  const int lane = threadIdx.x % 32, row = 2 * lane;
  float logs[2];
  UNROLL for (int i = 0; i < 2; i++) {
    logs[i] = row + i < count ? args.log_decay.row(first_row + row + i)[blockIdx.x] : 0;
    shared.betas[row + i] = row + i < count ? args.beta.row(first_row + row + i)[blockIdx.x] : 0;
    logs[i] = (logs[i] < FLOOR ? FLOOR : logs[i]) * LOG2_E;
  }
  float sum = logs[0] + logs[1];
  UNROLL for (int apart = 1; apart < 32; apart *= 2) {
    const float earlier = __shfl_sync(~0u, sum, max(lane - apart, 0));
    if (lane >= apart) sum += earlier;
  }
  const float last = __shfl_sync(~0u, sum, 31), sums[2] = {sum - logs[1], sum};
  UNROLL for (int i = 0; i < 2; i++) {
    shared.log_decays[row + i] = sums[i];
    out.since_start[row + i] = fast_exp2(sums[i]), out.until_end[row + i] = fast_exp2(last - sums[i]);
  }
}

// Thread j finds column j of T by forward substitution, in f32.
DEV void solve(const Shared& shared, Couplings& out) {
  const int j = threadIdx.x;
  float column[CHUNK];
  UNROLL for (int i = 0; i < CHUNK; i++) column[i] = i == j ? shared.betas[j] : 0;
  auto eliminate = [&](int known) {
    UNROLL for (int first = 0; first < CHUNK; first += 4) {
      if (first + 3 <= known) continue;
      const float4 quad = *(const float4*)&shared.system[known][first];
      const float factors[4] = {quad.x, quad.y, quad.z, quad.w};
      UNROLL for (int i = 0; i < 4; i++)
        if (first + i > known) column[first + i] -= factors[i] * column[known];
    }
    settle(column, CHUNK);
  };
  // The second warp's columns start with 32 zeros.
  if (j < 32) UNROLL for (int known = 0; known < 32; known++) eliminate(known);
  UNROLL for (int known = 32; known < CHUNK - 1; known++) eliminate(known);
  UNROLL for (int i = 0; i < CHUNK; i += 8) {
    auto pair = [&](int at) { return halves(column[i + at], column[i + at + 1]); };
    if (i / 16 >= j / 16) out.solution[triangle(i / 16, 0) + j / 16].rows[j / 8 % 2][i / 8 % 2][j % 8] = {pair(0), pair(2), pair(4), pair(6)};
  }
}

KERNEL(delta_prepare, 4) {
  launch_next();
  const int head = blockIdx.x, chunk = blockIdx.y, lane = threadIdx.x % 32, warp = warp_index();
  int first_row = 0, count = 0;
  for (int index = 0; index < args.span_count && count <= 0; index++) {
    const SpanInfo span = args.spans[index];
    const int offset = (chunk - first_chunk(span, index)) * CHUNK;
    if (offset < 0 || !span.rows) return;
    first_row = span.first_row + offset, count = span.rows - offset;
  }
  if (count <= 0) return;
  pdl_wait(args.timestamp);

  Shared& shared = *(Shared*)shared_memory;
  Couplings& out = ((Couplings*)args.chunk_matrices)[chunk * gridDim.x + head];
  Directions* copy = head < KEY_HEADS ? (Directions*)args.qk_tiles + chunk * KEY_HEADS + head : nullptr;
  auto& [all_keys, all_queries] = shared.rounded;
  const int warp_row = 16 * warp, key_at = head % KEY_HEADS * KEY_DIM;
  if (!warp) sum_gates(args, shared, out, first_row, count);
  round_rows(all_keys[warp], copy ? copy->keys[warp] : nullptr, copy ? copy->key_rests[warp] : nullptr, args.keys, first_row + warp_row, count - warp_row, key_at);
  round_rows(all_queries[warp], copy ? copy->queries[warp] : nullptr, nullptr, args.queries, first_row + warp_row, count - warp_row, key_at);
  __syncthreads();

  float overlaps[CHUNK_TILES][8] = {}, readings[CHUNK_TILES][8] = {};
  ROLLED for (int k = 0; k < KEY_TILES; k++) {
    u32 keys[4], queries[4], earlier[4];
    load_tile(keys, all_keys[warp][k]), load_tile(queries, all_queries[warp][k]);
    const u32 a[2][4] = {{keys[0], keys[2], keys[1], keys[3]}, {queries[0], queries[2], queries[1], queries[3]}};
    UNROLL for (int tile = 0; tile < CHUNK_TILES; tile++)
      if (tile <= warp) load_tile(earlier, all_keys[tile][k]), times_rows(overlaps[tile], a[0], earlier), times_rows(readings[tile], a[1], earlier);
  }
  __syncthreads();

  UNROLL for (int tile = 0; tile < CHUNK_TILES; tile++)
    UNROLL for (int quarter = 0; quarter < 4; quarter++) {
      if (tile > warp) continue;
      const int i = warp_row + quarter % 2 * 8 + lane / 4;
      float pair[2];
      UNROLL for (int odd = 0; odd < 2; odd++) {
        const int j = 16 * tile + quarter / 2 * 8 + 2 * (lane % 4) + odd;
        const float decay = i >= j ? fast_exp2(shared.log_decays[i] - shared.log_decays[j]) : 0;
        shared.system[j][i] = shared.betas[i] * decay * overlaps[tile][2 * quarter + odd];
        pair[odd] = decay * readings[tile][2 * quarter + odd];
      }
      ((u32*)out.readings[triangle(warp, tile)].rows[quarter % 2][quarter / 2])[lane] = halves(pair[0], pair[1]);
    }
  __syncthreads();
  if (threadIdx.x < CHUNK) solve(shared, out);
}
