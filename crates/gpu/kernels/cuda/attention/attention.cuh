// What the attention kernels share. Scores are kept in units of log 2.
#pragma once

// The cache's layout, which `cache_entry` in row_ops.cuh describes.
constexpr int VALUE_AT = LATENT ? 0 : Q8_KEYS ? KEY_DIM / 2 : KEY_DIM, VALUE_SCALES_AT = Q8_KEYS && !LATENT ? KEY_DIM / 32 : 0;
constexpr int LAST_DIM = LATENT ? KEY_DIM : VALUE_DIM;
constexpr int ENTRY = VALUE_AT + (Q8_VALUES ? LAST_DIM / 2 : LAST_DIM), SCALES = VALUE_SCALES_AT + (Q8_VALUES ? LAST_DIM / 32 : 0);
constexpr int HEAD_PAGE = PAGE_TOKENS * (ENTRY + SCALES);
constexpr int QUERY_WIDTH = ceil_div(KV_HEADS * GROUP * KEY_DIM, 64) * 64, OUT_WIDTH = KV_HEADS * GROUP * VALUE_DIM;
// Wide values are shared out among blocks or warpgroups, each of which computes the scores again.
constexpr int COLUMN_BLOCKS = ceil_div(VALUE_DIM, COLUMNS);
// Below any score, yet finite, so that a row that has seen no key yet makes no NaN.
constexpr float NO_SCORE = -1e30f;

DEV int first_seen(const Args& args, int position) { return max(0, position + 1 - args.window); }

// The entries of one KV head in a page.
DEV const u16* entries_of(const Args& args, u64 page, int kv_head) { return args.cache + (page * KV_HEADS + kv_head) * HEAD_PAGE; }

// Eight neighbouring values of a Q8_0 key or value.
struct Quants {
  uint2 bytes;
  u32 scale;

  DEV uint4 widened() const {
    // Under the byte 0x64, a quant plus 128 is the f16 of the quant plus 1152.
    auto pair = [&](u32 word, u32 picks) { return hmul(hfma(__byte_perm(word, 0x64646464, picks), 0x3c003c00, 0xe480e480), splat(scale, 0)); };
    return {pair(bytes.x, 0x4140), pair(bytes.x, 0x4342), pair(bytes.y, 0x4140), pair(bytes.y, 0x4342)};
  }
};

// Those from `column` on, at position `key` of a page. What is not wanted widens to zeros.
template <bool VALUES> DEV Quants quants_of(const u16* entries, u32 key, u32 column, bool wanted = true) {
  const u16* scale = entries + PAGE_TOKENS * (ENTRY + (VALUES ? VALUE_SCALES_AT : 0) + column / 32) + key;
  return {__ldcg((const uint2*)(entries + key * ENTRY + (VALUES ? VALUE_AT : 0) + column / 2)), wanted ? u32(__ldcg(scale)) : 0};
}

// Calls store(i, load(i).widened()) for each i below COUNT, with BATCH loads in flight together.
template <int COUNT, int BATCH, class Load, class Store> DEV void widen_each(Load load, Store store) {
  UNROLL for (int first = 0; first < COUNT; first += BATCH) {
    decltype(load(0)) quants[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++)
      if (first + i < COUNT) quants[i] = load(first + i);
    UNROLL for (int i = 0; i < BATCH; i++)
      if (first + i < COUNT) store(first + i, quants[i].widened());
  }
}

// Queries are plain rows of an operand.
DEV const u16* query_of(const Args& args, int row, int head) { return args.queries.values + u64(row) * QUERY_WIDTH + head * KEY_DIM; }

DEV float score_of(const Args& args, float dot) {
  return CAPPED ? capped(dot * (args.scale * OPERAND_SCALE), args.cap) * LOG2_E : dot * (args.scale * (OPERAND_SCALE * LOG2_E));
}
