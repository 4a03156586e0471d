// Shared by the attention shaders: the paged KV cache, and scores in base 2. The constants and the cache's
// layout are those of cuda/attention/attention.cuh.
#pragma once

// What the queries' products with the keys, and the values, must be multiplied by.
const float DOT_SCALE = OPERAND_SCALE * (BF16_KEYS != 0 ? OPERAND_SCALE : 1);
const float VALUE_SCALE = BF16_VALUES != 0 ? OPERAND_SCALE : 1;

// In units of u16.
const uint VALUE_OFFSET = LATENT != 0 ? 0 : KEY_DIM * KEY_BITS / 16;
const uint VALUE_SCALES_OFFSET = KEY_BITS < 16 && LATENT == 0 ? KEY_DIM / 32 : 0;
const uint LAST_DIM = LATENT != 0 ? KEY_DIM : VALUE_DIM;
const uint ENTRY = VALUE_OFFSET + LAST_DIM * VALUE_BITS / 16;
const uint SCALES = VALUE_SCALES_OFFSET + (VALUE_BITS < 16 ? LAST_DIM / 32 : 0);

const uint QUERY_WIDTH = CEIL_DIV(KV_HEADS * GROUP * KEY_DIM, 64) * 64,
           OUT_WIDTH = KV_HEADS * GROUP * VALUE_DIM;
// Wide values are split over several blocks.
const uint COLUMN_BLOCKS = VALUE_DIM / COLUMNS;
// Both are finite, as drivers may assume that all floats are. A masked score gives a probability of 0 even
// while its query has seen no key.
const float INITIAL_MAX = -1e30, MASKED = -2e30;

int window_start(int position) { return max(0, position + 1 - args.window); }

// The last position of a span whose rows see each other, or else -1.
int horizon_of(uint span) {
#if BY_SPAN
  return Ints(args.horizons).at[span];
#else
  return -1;
#endif
}

// One KV head's page, and a position within it.
struct Entry {
  u64 page;
  uint slot;
};
Entry entry_at(int table, uint kv_head, uint position) {
  const u64 page = page_of(args.pages, table, position) * KV_HEADS + kv_head;
  return Entry(args.cache + page * (2 * PAGE_TOKENS * (ENTRY + SCALES)), position % PAGE_TOKENS);
}

#define bits_of(is_value) (is_value ? VALUE_BITS : KEY_BITS)

// The eight elements of a key or a value from `column` on, as they are stored. Quantized ones have their
// scale in w. Nothing here waits for a load.
uvec4 fetch_cached(Entry entry, const bool is_value, uint column) {
  const uint bits = bits_of(is_value);
  const uint at = entry.slot * ENTRY + (is_value ? VALUE_OFFSET : 0) + column * bits / 16;
  if (bits == 16) return ConstWord4s(entry.page).at[at / 8];
  const uint scale_at =
      PAGE_TOKENS * (ENTRY + (is_value ? VALUE_SCALES_OFFSET : 0) + column / 32) + entry.slot;
  const uvec2 quants = bits == 8 ? ConstWord2s(entry.page).at[at / 4] : uvec2(Words(entry.page).at[at / 2]);
  return uvec4(quants, 0, uint(ConstHalves(entry.page).at[scale_at]));
}

// Those elements are their levels times their scale.
mat2x4 cached_levels(uvec4 stored, const bool is_value) {
  if (bits_of(is_value) == 16) return mat2x4(unpack_half4(stored.xy), unpack_half4(stored.zw));
  if (bits_of(is_value) == 8) return mat2x4(bytes_plus_1024(stored.x), bytes_plus_1024(stored.y)) - 1152;
  const vec4 even = bytes_plus_1024(stored.x & 0x0f0f0f0fu),
             odd = bytes_plus_1024(stored.x >> 4 & 0x0f0f0f0fu);
  return mat2x4(even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w) - 1032;
}
float cached_scale(uvec4 stored, const bool is_value) {
  return bits_of(is_value) == 16 ? 1 : unpack_half(stored.w);
}
uvec4 cached_halves(uvec4 stored, const bool is_value) {
  if (bits_of(is_value) == 16) return stored;
  const mat2x4 elements = cached_levels(stored, is_value) * cached_scale(stored, is_value);
  return uvec4(pack_half4(elements[0]), pack_half4(elements[1]));
}

uvec4 load_query(uint row, uint head, uint column) {
  return ConstWord4s(row_of(args.queries, row, QUERY_WIDTH)).at[(head * KEY_DIM + column) / 8];
}

// The score of a key that is `distance` positions back: scaled, soft-capped if CAPPED, and with its bias.
float score_of(float product, uint row, uint head, int distance) {
#if CAPPED
  float score = capped(vec4(product * (args.scale * DOT_SCALE)), args.cap).x * LOG2_E;
#else
  float score = product * (args.scale * (DOT_SCALE * LOG2_E));
#endif
#if BIAS_EXTENT > 0
  if (uint(distance) < BIAS_EXTENT)
    score += Floats(row_of(args.bias, row)).at[head * BIAS_EXTENT + distance] * LOG2_E;
#endif
  return score;
}

// What normalizes a query's output, given its largest score and the sum of exp2(score - row_max).
float inverse_sum(uint row, uint head, float row_max, float row_sum) {
#if SINKS
  // The limit keeps the sum finite for a sink far above all scores.
  row_sum += exp2(min(Floats(row_of(args.sinks, row)).at[head] * LOG2_E - row_max, 100));
#endif
  return VALUE_SCALE / row_sum;
}

void store_output(vec4 values, uint row, uint head, uint column) {
  const uint at = (head * VALUE_DIM + column) / 4;
  if (args.out_.values != 0) Float4s(args.out_.values + u64(row) * (4 * OUT_WIDTH)).at[at] = values;
  else Word2s(row_of(args.out_.operand, row, OUT_WIDTH)).at[at] = pack_half4(values / OPERAND_SCALE);
}
