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
#define own_key (thread / KEY_THREADS)
#define key_lane (thread % KEY_THREADS)
// The next step's keys are on their way into registers while the teams multiply.
uvec4 keys[CEIL_DIV(KEY_STEP / 8, KEY_THREADS)];

// A query's scores may exceed the one that they are relative to by this much, so its sums are seldom
// rescaled. The idea is FlashAttention-4's.
const float MAX_EXCESS = 8;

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

void fetch_keys(Entry entry, uint column) {
  UNROLL
  for (uint i = 0, at = key_lane; i < keys.length(); i++, at += KEY_THREADS)
    keys[i] = fetch_cached(entry, false, column + 8 * min(at, KEY_STEP / 8 - 1));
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
  // A masked entry may hold anything, including NaN, so the nearest visible one is read instead.
#define OWN_ENTRY(start) entry_at(span.table, kv_head, clamp(start + int(own_key), first_key, last_key))
  const int first_start = first_key / int(KEYS) * int(KEYS);
  Entry next = OWN_ENTRY(first_start);
  fetch_keys(next, 0);
  NO_UNROLL
  for (int start = first_start; start <= last_key; start += int(KEYS)) {
    const Entry entry = next;
    next = OWN_ENTRY(start + int(KEYS));
    uvec4 values[CEIL_DIV(COLUMNS / 8, KEY_THREADS)];
    UNROLL
    for (uint i = 0, at = key_lane; i < values.length(); i++, at += KEY_THREADS)
      values[i] = fetch_cached(entry, true, first_column + 8 * min(at, COLUMNS / 8 - 1));

    // ---- S = Q K^T ----
    Sums products[KEYS / TILE_N];
    UNROLL
    for (uint n = 0; n < KEYS / TILE_N; n++) products[n] = zero_sums();
    NO_UNROLL
    for (uint column = 0; column < KEY_DIM; column += KEY_STEP) {
      barrier();
      if (KEEPS_QUERIES == 0) stage_queries(column);
      UNROLL
      for (uint i = 0, at = key_lane; i < keys.length(); i++, at += KEY_THREADS)
        if (at < KEY_STEP / 8) tiles[KV_AT + own_key * KEY_PITCH + at] = cached_halves(keys[i], false);
      barrier();
      const bool is_last = column + KEY_STEP == KEY_DIM;
      fetch_keys(is_last ? next : entry, is_last ? 0 : column + KEY_STEP);
      EACH_K(KEY_STEP) {
        const Left left =
            load_left(team_query * QUERY_PITCH + (KEEPS_QUERIES != 0 ? column / 8 : 0), QUERY_PITCH, k);
        UNROLL
        for (uint n = 0; n < KEYS / TILE_N; n++)
          products[n] =
              multiply_add(left, load_transposed(KV_AT + n * TILE_N * KEY_PITCH, KEY_PITCH, k), products[n]);
      }
    }
    UNROLL
    for (uint n = 0; n < KEYS / TILE_N; n++)
      store_sums(products[n], team_scores + n * TILE_N / 4, SCORE_PITCH);
    barrier();

    // ---- The online softmax. A query's scores give way to the factor for its sums. ----
    vec4 scores[OWN_QUADS];
    const int own_start = start + int(4 * (thread % LANES * OWN_QUADS));
    UNROLL
    for (uint quad = 0; quad < OWN_QUADS; quad++) {
      scores[quad] = uintBitsToFloat(tiles[own_scores + quad]);
      UNROLL
      for (uint i = 0; i < 4; i++)
        scores[quad][i] = score_of(scores[quad][i], row, head, position - own_start - int(4 * quad + i));
    }
    if (start < own_first || start + int(KEYS) - 1 > own_last) {
      UNROLL
      for (int i = 0; i < 4 * OWN_QUADS; i++)
        if (own_start + i < own_first || own_start + i > own_last) scores[i / 4][i % 4] = MASKED;
    }
    float new_max = row_max;
    UNROLL
    for (uint i = 0; i < 4 * OWN_QUADS; i++) new_max = max(new_max, scores[i / 4][i % 4]);
    new_max = lanes_max(new_max, LANES);
    if (new_max <= row_max + MAX_EXCESS) new_max = row_max;
    const float rescale = new_max == row_max ? 1 : exp2(row_max - new_max);
    // A team of several subgroups cannot vote.
    const bool rescales = TEAM > SUBGROUP || subgroupAny(rescale != 1);
    row_max = new_max, row_sum *= rescale;
    UNROLL
    for (uint quad = 0; quad < OWN_QUADS; quad += 2) {
      const vec4 low = exp2(scores[quad] - row_max), high = exp2(scores[quad + 1] - row_max);
      row_sum += dot(low + high, vec4(1));
      tiles[WEIGHTS_AT + query * WEIGHT_PITCH + (thread % LANES * OWN_QUADS + quad) / 2] =
          uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
      if (rescales) tiles[own_scores + quad] = tiles[own_scores + quad + 1] = uvec4(floatBitsToUint(rescale));
    }
    UNROLL
    for (uint i = 0, at = key_lane; i < values.length(); i++, at += KEY_THREADS)
      if (at < COLUMNS / 8) tiles[KV_AT + own_key * VALUE_PITCH + at] = cached_halves(values[i], true);
    barrier();

    // ---- O = O * factor + P V ----
    if (rescales) {
      const Sums factors = load_sums(team_scores, SCORE_PITCH);
      UNROLL
      for (uint n = 0; n < COLUMNS / TILE_N; n++) sums[n] = times_each(sums[n], factors);
    }
    EACH_K(KEYS) {
      const Left left = load_left(WEIGHTS_AT + team_query * WEIGHT_PITCH, WEIGHT_PITCH, k);
      UNROLL
      for (uint n = 0; n < COLUMNS / TILE_N; n++)
        sums[n] =
            multiply_add(left, load_right(KV_AT + k * VALUE_PITCH + n * TILE_N / 8, VALUE_PITCH), sums[n]);
    }
  }

  // ---- Normalize and store, KEYS columns at a time ----

  const float factor = inverse_sum(row, head, row_max, lanes_sum(row_sum, LANES));
  NO_UNROLL
  for (uint column = 0; column < COLUMNS; column += KEYS) {
    team_barrier();
    // NVIDIA's compiler does not unroll the outer loop, and a variable index would move the sums to memory.
    UNROLL
    for (uint n = 0; n < COLUMNS / TILE_N; n++)
      if (n * TILE_N / KEYS * KEYS == column)
        store_sums(sums[n], team_scores + n * TILE_N % KEYS / 4, SCORE_PITCH);
    team_barrier();
    if (first_query + query < span.rows * GROUP) {
      UNROLL
      for (uint quad = 0; quad < OWN_QUADS; quad++)
        store_output(uintBitsToFloat(tiles[own_scores + quad]) * factor, row, head,
                     first_column + column + 4 * (thread % LANES * OWN_QUADS + quad));
    }
  }
}
