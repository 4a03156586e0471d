// What the attention kernels share. Scores are kept in units of log 2.
#pragma once

constexpr int ENTRY = KEY_DIM + (LATENT ? 0 : VALUE_DIM), VALUE_AT = LATENT ? 0 : KEY_DIM;
constexpr int QUERY_WIDTH = ceil_div(KV_HEADS * GROUP * KEY_DIM, 64) * 64, OUT_WIDTH = KV_HEADS * GROUP * VALUE_DIM;
// Wide values are shared out among blocks or warpgroups, each of which computes the scores again.
constexpr int COLUMN_BLOCKS = ceil_div(VALUE_DIM, COLUMNS);
// Below any score, yet finite, so that a row that has seen no key yet makes no NaN.
constexpr float NO_SCORE = -1e30f;

DEV int first_seen(const Args& args, int position) { return max(0, position + 1 - args.window); }

// The entries of one KV head in a page.
DEV const u16* entries_of(const Args& args, u64 page, int kv_head) { return args.cache + (page * KV_HEADS + kv_head) * (PAGE_TOKENS * ENTRY); }

// Queries are plain rows of an operand.
DEV const u16* query_of(const Args& args, int row, int head) { return args.queries.values + u64(row) * QUERY_WIDTH + head * KEY_DIM; }

DEV float score_of(const Args& args, float dot) {
  return CAPPED ? capped(dot * (args.scale * OPERAND_SCALE), args.cap) * LOG2_E : dot * (args.scale * (OPERAND_SCALE * LOG2_E));
}
