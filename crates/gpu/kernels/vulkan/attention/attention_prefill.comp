// Flash attention for prefill. A query is a pair of a row and a head of its GQA group. Tiles of keys start at
// multiples of their size, and a masked tile changes nothing, so a result does not depend on the micro-batch.
//
// Grid:  (KV heads x column blocks, tiles of QUERIES queries).
// Block: each team multiplies TILE_M queries. Their scores pass through shared memory, where LANES threads
//        compute each query's softmax.
// Constants: those of attention.glsl and matrix.glsl; KEY_STEP, the keys' columns that are staged at once;
//   and KEEPS_QUERIES, whether all of the queries' columns stay in shared memory.
#include "common/common.glsl"
#include "attention/attention.glsl"

const uint KEYS = 32, LANES = TEAM / TILE_M, QUERIES = THREADS / LANES, OWN_QUADS = KEYS / LANES / 4;
// The padding avoids bank conflicts. Keys and values take turns in one buffer.
const uint QUERY_VECTORS = (KEEPS_QUERIES != 0 ? KEY_DIM : KEY_STEP) / 8, QUERY_PITCH = QUERY_VECTORS + 1;
const uint KEY_PITCH = KEY_STEP / 8 + 1, VALUE_PITCH = COLUMNS / 8 + 1;
const uint SCORE_PITCH = KEYS / 4 + 1, WEIGHT_PITCH = KEYS / 8 + 1;
const uint KV_AT = QUERIES * QUERY_PITCH, SCORES_AT = KV_AT + KEYS * MAX(KEY_PITCH, VALUE_PITCH);
const uint WEIGHTS_AT = SCORES_AT + QUERIES * SCORE_PITCH;
#define SHARED_VECTORS (WEIGHTS_AT + QUERIES * WEIGHT_PITCH)
#include "common/matrix.glsl"

// A key is loaded by this many neighbouring threads.
const uint KEY_THREADS = THREADS / KEYS;

SpanInfo span;
uint first_query, kv_head;
int horizon;

// A span's tiles are numbered from its end, so that those with the most keys start first. Spans of fewer than
// `min_rows` are left to the decode shader.
bool find_tile(uint tile) {
  for (uint i = 0; i < args.span_count; i++) {
    const int rows = SpanInfos(args.spans).at[i].rows;
    const uint count = rows < args.min_rows ? 0 : CEIL_DIV(rows * GROUP, QUERIES);
    if (tile < count) {
      span = SpanInfos(args.spans).at[i], first_query = (count - 1 - tile) * QUERIES, horizon = horizon_of(i);
      return true;
    }
    tile -= count;
  }
  return false;
}

// Queries past the span's end repeat its last one.
uint index_of(uint query) { return min(first_query + query, uint(span.rows * GROUP - 1)); }
uint row_of(uint query) { return span.first_row + index_of(query) / GROUP; }
uint head_of(uint query) { return kv_head * GROUP + index_of(query) % GROUP; }
// Where a query's window ends. Bidirectional attention is a window of 2 RADIUS + 1 that ends RADIUS ahead.
int position_of(uint query) { return span.position + int(index_of(query) / GROUP) + RADIUS; }
int last_key_of(uint query) {
  return RADIUS > 0 ? min(position_of(query), span.position + span.rows - 1)
                    : max(position_of(query), horizon);
}

void stage_queries(uint first_column) {
  for (uint item = thread; item < QUERIES * QUERY_VECTORS; item += THREADS) {
    const uint query = item / QUERY_VECTORS, at = item % QUERY_VECTORS;
    tiles[query * QUERY_PITCH + at] = load_query(row_of(query), head_of(query), first_column + 8 * at);
  }
}

void main() {
  if (!find_tile(block.y)) return;
  kv_head = block.x / COLUMN_BLOCKS;
  const uint first_column = block.x % COLUMN_BLOCKS * COLUMNS;
  const int first_key = window_start(position_of(0)), last_key = last_key_of(QUERIES - 1);
  const uint query = thread / LANES, row = row_of(query), head = head_of(query), team_query = team * TILE_M;
  const int position = position_of(query), own_first = window_start(position), own_last = last_key_of(query);
  const uint own_scores = SCORES_AT + query * SCORE_PITCH + thread % LANES * OWN_QUADS;
  const uint team_scores = SCORES_AT + team_query * SCORE_PITCH;
  if (KEEPS_QUERIES != 0) stage_queries(0);

  Sums sums[COLUMNS / TILE_N];
  UNROLL
  for (uint n = 0; n < COLUMNS / TILE_N; n++) sums[n] = zero_sums();
  float row_max = INITIAL_MAX, row_sum = 0;
  NO_UNROLL
  for (int start = first_key / int(KEYS) * int(KEYS); start <= last_key; start += int(KEYS)) {
    // A masked entry may hold anything, including NaN, so the nearest visible one is read instead.
    const uint key = thread / KEY_THREADS, key_lane = thread % KEY_THREADS;
    const Entry entry = entry_at(span.table, kv_head, clamp(start + int(key), first_key, last_key));

    // ---- S = Q K^T ----
    Sums products[KEYS / TILE_N];
    UNROLL
    for (uint n = 0; n < KEYS / TILE_N; n++) products[n] = zero_sums();
    NO_UNROLL
    for (uint column = 0; column < KEY_DIM; column += KEY_STEP) {
      uvec4 keys[CEIL_DIV(KEY_STEP / 8, KEY_THREADS)];
      UNROLL
      for (uint i = 0, at = key_lane; i < keys.length(); i++, at += KEY_THREADS)
        keys[i] = load_cached(entry, false, column + 8 * min(at, KEY_STEP / 8 - 1));
      barrier();
      if (KEEPS_QUERIES == 0) stage_queries(column);
      UNROLL
      for (uint i = 0, at = key_lane; i < keys.length(); i++, at += KEY_THREADS)
        if (at < KEY_STEP / 8) tiles[KV_AT + key * KEY_PITCH + at] = keys[i];
      barrier();
      UNROLL
      for (uint k = 0; k < KEY_STEP; k += TILE_K) {
        const Left left =
            load_left(team_query * QUERY_PITCH + (KEEPS_QUERIES != 0 ? column / 8 : 0), QUERY_PITCH, k);
        UNROLL
        for (uint n = 0; n < KEYS / TILE_N; n++)
          products[n] =
              multiply_add(left, load_transposed(KV_AT + n * TILE_N * KEY_PITCH, KEY_PITCH, k), products[n]);
      }
    }
    uvec4 values[CEIL_DIV(COLUMNS / 8, KEY_THREADS)];
    UNROLL
    for (uint i = 0, at = key_lane; i < values.length(); i++, at += KEY_THREADS)
      values[i] = load_cached(entry, true, first_column + 8 * min(at, COLUMNS / 8 - 1));
    UNROLL
    for (uint n = 0; n < KEYS / TILE_N; n++)
      store_sums(products[n], team_scores + n * TILE_N / 4, SCORE_PITCH);
    barrier();

    // ---- The online softmax. A query's scores give way to the factor for its sums. ----
    vec4 scores[OWN_QUADS];
    float new_max = row_max;
    UNROLL
    for (uint quad = 0; quad < OWN_QUADS; quad++) {
      scores[quad] = uintBitsToFloat(tiles[own_scores + quad]);
      UNROLL
      for (uint i = 0; i < 4; i++) {
        const int seen = start + int(4 * (thread % LANES * OWN_QUADS + quad) + i);
        scores[quad][i] = seen >= own_first && seen <= own_last
                              ? score_of(scores[quad][i], row, head, position - seen)
                              : MASKED;
        new_max = max(new_max, scores[quad][i]);
      }
    }
    new_max = lanes_max(new_max, LANES);
    const float rescale = new_max == row_max ? 1 : exp2(row_max - new_max);
    row_max = new_max, row_sum *= rescale;
    UNROLL
    for (uint quad = 0; quad < OWN_QUADS; quad += 2) {
      const vec4 low = exp2(scores[quad] - row_max), high = exp2(scores[quad + 1] - row_max);
      row_sum += dot(low + high, vec4(1));
      tiles[WEIGHTS_AT + query * WEIGHT_PITCH + (thread % LANES * OWN_QUADS + quad) / 2] =
          uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
      tiles[own_scores + quad] = tiles[own_scores + quad + 1] = uvec4(floatBitsToUint(rescale));
    }
    UNROLL
    for (uint i = 0, at = key_lane; i < values.length(); i++, at += KEY_THREADS)
      if (at < COLUMNS / 8) tiles[KV_AT + key * VALUE_PITCH + at] = values[i];
    barrier();

    // ---- O = O * factor + P V ----
    const Sums factors = load_sums(team_scores, SCORE_PITCH);
    UNROLL
    for (uint n = 0; n < COLUMNS / TILE_N; n++) sums[n] = times_each(sums[n], factors);
    UNROLL
    for (uint k = 0; k < KEYS; k += TILE_K) {
      const Left left = load_left(WEIGHTS_AT + team_query * WEIGHT_PITCH, WEIGHT_PITCH, k);
      UNROLL
      for (uint n = 0; n < COLUMNS / TILE_N; n++)
        sums[n] =
            multiply_add(left, load_right(KV_AT + k * VALUE_PITCH + n * TILE_N / 8, VALUE_PITCH), sums[n]);
    }
  }

  // ---- Normalize and store, KEYS columns at a time ----

  const float factor = inverse_sum(row, head, row_max, lanes_sum(row_sum, LANES));
  UNROLL
  for (uint column = 0; column < COLUMNS; column += KEYS) {
    team_barrier();
    UNROLL
    for (uint n = 0; n < KEYS / TILE_N; n++)
      store_sums(sums[column / TILE_N + n], team_scores + n * TILE_N / 4, SCORE_PITCH);
    team_barrier();
    if (first_query + query < span.rows * GROUP) {
      UNROLL
      for (uint quad = 0; quad < OWN_QUADS; quad++)
        store_output(uintBitsToFloat(tiles[own_scores + quad]) * factor, row, head,
                     first_column + column + 4 * (thread % LANES * OWN_QUADS + quad));
    }
  }
}
