// Decode attention over the paged KV cache, with split-KV. It also runs all sparse attention.
//
// Grid:  (KV splits, KV heads x head blocks x column blocks, rows). The last split to finish merges them
//        all, in a fixed order. Given `spans`, the last axis counts those, and only the spans of one row
//        are computed.
// Block: it takes KEYS keys at a time. Eight lanes compute a key's scores. Then 16 threads take every
//        PARTS-th value, eight columns each, and keep an online softmax of their own.
// Constants: those of attention.glsl, and HEADS (query heads per block).
#include "common/common.glsl"
#include "attention/attention.glsl"
#include "common/last_block.glsl"

const uint KEYS = 64, PARTS = THREADS / 16, HEAD_BLOCKS = CEIL_DIV(GROUP, HEADS), QUADS = COLUMNS / 4;
// Short contexts are not split, since merging takes longer than a few more keys.
const uint MAX_UNSPLIT_KEYS = 2 * KEYS;

shared uvec4 queries[HEADS][KEY_DIM / 8];
shared float scores[2][HEADS][KEYS];
// A partial result is a head's unnormalized outputs, and then its largest score and its sum of exponentials.
shared vec4 partials[PARTS][HEADS][QUADS + 1];

uint row;
RowInfo info;
// What the row sees: positions, or in sparse attention the entries of its list.
int first_key, last_key;

// Negative if the row does not see that key.
int position_of(int key) {
  if (key > last_key) return -1;
#if SPARSE_WIDTH > 0
  return int(Floats(row_of(args.positions, row)).at[key]);
#else
  return key;
#endif
}
// A masked entry may hold anything, including NaN, so the row's own is read instead.
Entry visible_entry(uint kv_head, int position) {
  return entry_at(info.table, kv_head, position < 0 ? info.position : position);
}

// Adds a partial result's four columns and its statistics to others.
void merge(inout vec4 values, inout vec2 statistics, vec4 other_values, vec2 other) {
  const float row_max = max(statistics.x, other.x);
  const vec2 weights = exp2(vec2(statistics.x, other.x) - row_max);
  values = values * weights.x + other_values * weights.y;
  statistics = vec2(row_max, statistics.y * weights.x + other.y * weights.y);
}

void main() {
  // ---- Find this block's split of the context ----

  row = block.z;
  if (args.spans != 0) {
    if (SpanInfos(args.spans).at[row].rows != 1) return;
    row = SpanInfos(args.spans).at[row].first_row;
  }
  info = RowInfos(args.rows).at[row];
  if (info.position < 0) return;
#if BLOCK_MASK
  const SpanInfo span = SpanInfos(args.whole_spans).at[info.span];
  info.position = span.position + span.rows - 1;
#endif
  const int last = max(info.position, horizon_of(info.span));
  first_key = window_start(info.position), last_key = SPARSE_WIDTH > 0 ? min(last, SPARSE_WIDTH - 1) : last;
  const uint count = last_key - first_key + 1;
  const uint splits = count <= MAX_UNSPLIT_KEYS ? 1 : min(gl_NumWorkGroups.x, CEIL_DIV(count, KEYS));
  if (block.x >= splits) return;

  const uint kv_head = block.y / (COLUMN_BLOCKS * HEAD_BLOCKS),
             first_column = block.y % COLUMN_BLOCKS * COLUMNS;
  const uint first_head = kv_head * GROUP + block.y / COLUMN_BLOCKS % HEAD_BLOCKS * HEADS;
  const uint last_head = kv_head * GROUP + GROUP - 1;
  for (uint item = thread; item < HEADS * KEY_DIM / 8; item += THREADS) {
    const uint head = item / (KEY_DIM / 8), at = item % (KEY_DIM / 8);
    queries[head][at] = load_query(row, min(first_head + head, last_head), 8 * at);
  }
  barrier();

  // ---- Main loop ----

  const uint part = thread / 16, vector = min(thread % 16, COLUMNS / 8 - 1);
  mat2x4 sums[HEADS];
  vec2 statistics[HEADS];
  UNROLL
  for (uint head = 0; head < HEADS; head++) sums[head] = mat2x4(0), statistics[head] = vec2(INITIAL_MAX, 0);
  uint stage = 0;
  NO_UNROLL
  for (int start = first_key + int(block.x * KEYS); start <= last_key; start += int(splits * KEYS)) {
    uvec4 values[KEYS / PARTS];
    UNROLL
    for (uint i = 0; i < KEYS / PARTS; i++) {
      const Entry entry = visible_entry(kv_head, position_of(start + int(i * PARTS + part)));
      values[i] = load_cached(entry, true, first_column + 8 * vector);
    }

    UNROLL
    for (uint i = 0; i < 8 * KEYS / THREADS; i++) {
      const uint key = (i * THREADS + thread) / 8;
      const int position = position_of(start + int(key));
      const Entry entry = visible_entry(kv_head, position);
      vec4 products[HEADS];
      UNROLL
      for (uint head = 0; head < HEADS; head++) products[head] = vec4(0);
      UNROLL
      for (uint first = 0; first < KEY_DIM / 8; first += 8) {
        const uint at = first + thread % 8;
        if (first + 8 > KEY_DIM / 8 && at >= KEY_DIM / 8) continue;
        const uvec4 halves = load_cached(entry, false, 8 * at);
        UNROLL
        for (uint head = 0; head < HEADS; head++) {
          products[head] += unpack_half4(halves.xy) * unpack_half4(queries[head][at].xy);
          products[head] += unpack_half4(halves.zw) * unpack_half4(queries[head][at].zw);
        }
      }
      UNROLL
      for (uint head = 0; head < HEADS; head++) {
        const float product = lanes_sum(dot(products[head], vec4(1)), 8);
        if (thread % 8 == head)
          scores[stage][head][key] =
              position < 0 ? MASKED
                           : score_of(product, row, min(first_head + head, last_head), last - position);
      }
    }
    barrier();

    UNROLL
    for (uint head = 0; head < HEADS; head++) {
      float row_max = statistics[head].x;
      UNROLL
      for (uint i = 0; i < KEYS / PARTS; i++) row_max = max(row_max, scores[stage][head][i * PARTS + part]);
      const float rescale = exp2(statistics[head].x - row_max);
      sums[head] *= rescale, statistics[head] = vec2(row_max, statistics[head].y * rescale);
      UNROLL
      for (uint i = 0; i < KEYS / PARTS; i++) {
        const float weight = exp2(scores[stage][head][i * PARTS + part] - row_max);
        sums[head] += weight * mat2x4(unpack_half4(values[i].xy), unpack_half4(values[i].zw));
        statistics[head].y += weight;
      }
    }
    stage ^= 1;
  }

  // ---- Merge the parts. A thread has four columns of one head. ----

  if (thread % 16 < COLUMNS / 8) {
    UNROLL
    for (uint head = 0; head < HEADS; head++) {
      partials[part][head][2 * vector] = sums[head][0], partials[part][head][2 * vector + 1] = sums[head][1];
      if (vector == 0) partials[part][head][QUADS] = statistics[head].xyxy;
    }
  }
  barrier();
  const uint head = min(thread / QUADS, HEADS - 1), quad = thread % QUADS;
  const bool has_output = thread < HEADS * QUADS && first_head + head <= last_head;
  vec4 total = vec4(0);
  vec2 merged = vec2(INITIAL_MAX, 0);
  UNROLL
  for (uint i = 0; i < PARTS; i++) merge(total, merged, partials[i][head][quad], partials[i][head][QUADS].xy);

  // ---- Merge the splits, in the block that finishes last ----

  if (splits > 1) {
    const uint item = block.z * gl_NumWorkGroups.y + block.y, STRIDE = HEADS * (QUADS + 1);
    CoherentFloat4s stored =
        CoherentFloat4s(args.partials + 16 * (item * gl_NumWorkGroups.x * STRIDE + head * (QUADS + 1)));
    if (has_output) stored.at[block.x * STRIDE + quad] = total;
    if (has_output && quad == 0) stored.at[block.x * STRIDE + QUADS] = merged.xyxy;
    if (!is_last_block(item, splits) || !has_output) return;
    total = vec4(0), merged = vec2(INITIAL_MAX, 0);
    for (uint i = 0; i < splits; i++)
      merge(total, merged, stored.at[i * STRIDE + quad], stored.at[i * STRIDE + QUADS].xy);
  }
  if (has_output)
    store_output(total * inverse_sum(row, first_head + head, merged.x, merged.y), row, first_head + head,
                 first_column + 4 * quad);
}
