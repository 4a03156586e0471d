// Decode attention over the paged KV cache, with split-KV. It also runs all sparse attention.
//
// Grid:  (KV splits, KV heads x head blocks x column blocks, rows). The last split to finish merges them
//        all, in a fixed order. Given `spans`, the last axis counts those, and only the spans of one row
//        are computed.
// Block: eight lanes take one head and every PARTS-th key, and keep an online softmax of their own.
//        Neighbours have other heads of the same key, and so share its loads.
// Constants: those of attention.glsl, and HEADS (query heads per block).
#include "common/common.glsl"
#include "attention/attention.glsl"
#include "common/last_block.glsl"

const uint PARTS = THREADS / 8 / HEADS, HEAD_BLOCKS = CEIL_DIV(GROUP, HEADS), QUADS = COLUMNS / 4;
// A lane's vectors of a key and of a value, and the keys that it loads at once.
const uint KEY_VECTORS = CEIL_DIV(KEY_DIM, 64), VALUE_VECTORS = CEIL_DIV(COLUMNS, 64);
const uint OWN_KEYS = clamp(16 / (KEY_VECTORS + VALUE_VECTORS), 1, 4), KEYS = OWN_KEYS * PARTS;
// Short contexts are not split, since merging takes longer than a few more keys.
const uint MAX_UNSPLIT_KEYS = MAX(2 * KEYS, 128);

#define lane (thread % 8)
#define own_head (thread / 8 % HEADS)
#define part (thread / 8 / HEADS)

// A partial result is a head's unnormalized outputs, its largest score and its sum of exponentials. A lane
// has some of the outputs' quads.
vec4 sums[2 * VALUE_VECTORS];
vec2 statistics;
uint quad_of(uint i) { return i / 2 * 16 + 2 * lane + i % 2; }

shared vec4 part_sums[2 * VALUE_VECTORS][THREADS];
shared vec2 part_statistics[HEADS][PARTS];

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

void clear() {
  UNROLL
  for (uint i = 0; i < sums.length(); i++) sums[i] = vec4(0);
  statistics = vec2(INITIAL_MAX, 0);
}

// Makes the partial result relative to a score that is at least its largest.
void rebase(float row_max) {
  const float factor = exp2(statistics.x - row_max);
  UNROLL
  for (uint i = 0; i < sums.length(); i++) sums[i] *= factor;
  statistics = vec2(row_max, statistics.y * factor);
}

// All get their head's statistics. The first parts each return the quad of their number.
vec4 merge_parts() {
  if (lane == 0) part_statistics[own_head][part] = statistics;
  barrier();
  float row_max = INITIAL_MAX, row_sum = 0;
  UNROLL
  for (uint i = 0; i < PARTS; i += 8) row_max = max(row_max, part_statistics[own_head][i + lane].x);
  rebase(lanes_max(row_max, 8));
  UNROLL
  for (uint i = 0; i < PARTS; i += 8) {
    const vec2 other = part_statistics[own_head][i + lane];
    row_sum += other.y * exp2(other.x - statistics.x);
  }
  statistics.y = lanes_sum(row_sum, 8);
  UNROLL
  for (uint i = 0; i < sums.length(); i++) part_sums[i][thread] = sums[i];
  barrier();
  vec4 total = vec4(0);
  if (part < sums.length()) {
    UNROLL
    for (uint i = 0; i < PARTS; i++) total += part_sums[part][8 * (i * HEADS + own_head) + lane];
  }
  return total;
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
  const uint in_group = block.y / COLUMN_BLOCKS % HEAD_BLOCKS * HEADS + own_head;
  const uint head = kv_head * GROUP + min(in_group, GROUP - 1);
  uvec4 query[KEY_VECTORS];
  UNROLL
  for (uint i = 0, at = 8 * lane; i < KEY_VECTORS; i++, at += 64)
    query[i] = KEY_DIM % 64 == 0 || at < KEY_DIM ? load_query(row, head, at) : uvec4(0);

  // ---- Main loop ----

  clear();
  NO_UNROLL
  for (int start = first_key + int(block.x * KEYS); start <= last_key; start += int(splits * KEYS)) {
    int positions[OWN_KEYS];
    uvec4 keys[OWN_KEYS][KEY_VECTORS], values[OWN_KEYS][VALUE_VECTORS];
    UNROLL
    for (uint key = 0; key < OWN_KEYS; key++) {
      positions[key] = position_of(start + int(key * PARTS + part));
      const Entry entry = visible_entry(kv_head, positions[key]);
      UNROLL
      for (uint i = 0; i < KEY_VECTORS; i++)
        keys[key][i] = fetch_cached(entry, false, min(64 * i + 8 * lane, KEY_DIM - 8));
      UNROLL
      for (uint i = 0; i < VALUE_VECTORS; i++)
        values[key][i] = fetch_cached(entry, true, first_column + min(64 * i + 8 * lane, COLUMNS - 8));
    }

    float scores[OWN_KEYS], row_max = statistics.x;
    UNROLL
    for (uint key = 0; key < OWN_KEYS; key++) {
      float product = 0;
      UNROLL
      for (uint i = 0; i < KEY_VECTORS; i++) {
        const mat2x4 levels = cached_levels(keys[key][i], false);
        product += cached_scale(keys[key][i], false) *
                   (dot(levels[0], unpack_half4(query[i].xy)) + dot(levels[1], unpack_half4(query[i].zw)));
      }
      product = lanes_sum(product, 8);
      scores[key] = positions[key] < 0 ? MASKED : score_of(product, row, head, last - positions[key]);
      row_max = max(row_max, scores[key]);
    }
    rebase(row_max);
    UNROLL
    for (uint key = 0; key < OWN_KEYS; key++) {
      const float weight = exp2(scores[key] - row_max);
      UNROLL
      for (uint i = 0; i < VALUE_VECTORS; i++) {
        const mat2x4 levels = cached_levels(values[key][i], true);
        const float factor = weight * cached_scale(values[key][i], true);
        sums[2 * i] += factor * levels[0], sums[2 * i + 1] += factor * levels[1];
      }
      statistics.y += weight;
    }
  }
  vec4 total = merge_parts();
  const bool has_quad = part < sums.length() && quad_of(part) < QUADS;

  // ---- Merge the splits, in the block that finishes last. A part takes every PARTS-th. ----

  if (splits > 1) {
    const uint item = block.z * gl_NumWorkGroups.y + block.y, STRIDE = HEADS * (QUADS + 1);
    CoherentFloat4s stored =
        CoherentFloat4s(args.partials + 16 * (item * gl_NumWorkGroups.x * STRIDE + own_head * (QUADS + 1)));
    if (has_quad) stored.at[block.x * STRIDE + quad_of(part)] = total;
    if (part == 0 && lane == 0) stored.at[block.x * STRIDE + QUADS] = statistics.xyxy;
    if (!is_last_block(item, splits)) return;
    clear();
    for (uint split = part; split < splits; split += PARTS) {
      const vec2 other = stored.at[split * STRIDE + QUADS].xy;
      rebase(max(statistics.x, other.x));
      const float weight = exp2(other.x - statistics.x);
      UNROLL
      for (uint i = 0; i < sums.length(); i++)
        sums[i] += weight * stored.at[split * STRIDE + min(quad_of(i), QUADS - 1)];
      statistics.y += weight * other.y;
    }
    total = merge_parts();
  }
  if (has_quad && in_group < GROUP)
    store_output(total * inverse_sum(row, head, statistics.x, statistics.y), row, head,
                 first_column + 4 * quad_of(part));
}
