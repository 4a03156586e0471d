// The gated delta rule, token after token, with the state in registers.
//
// The grid is (blocks of value columns, heads, spans). Eight lanes share a column of the state, and a
// slot of it is [head][column][key]. Inputs pass through two stages of shared memory.
#include "common/pdl.cuh"
#include "launch.h"

constexpr int COLUMNS = THREADS / 8, QUADS = KEY_DIM / 32;

struct alignas(16) Token {
  float query[KEY_DIM], key[KEY_DIM], value[COLUMNS], decay, beta;
};
static_assert(2 * STAGE_TOKENS * sizeof(Token) <= SHARED_BYTES);

DEV void request(const Args& args, Token* stage, int first_row, int count) {
  constexpr int UNITS = (2 * KEY_DIM + COLUMNS) / 4;
  const int head = args.grid.block_y(), key_at = head % KEY_HEADS * KEY_DIM;
  for (int unit = threadIdx.x; unit < count * UNITS; unit += THREADS) {
    const int row = first_row + unit / UNITS, at = unit % UNITS * 4;
    const float* from = at < KEY_DIM       ? args.queries.row(row) + key_at + at
                        : at < 2 * KEY_DIM ? args.keys.row(row) + key_at + (at - KEY_DIM)
                                           : args.values.row(row) + head * VALUE_DIM + args.grid.block_x() * COLUMNS + (at - 2 * KEY_DIM);
    copy16(shared_address(stage + unit / UNITS) + 4 * at, from);
  }
}

DEV float dot(const float4& a, const float4& b) { return (a.x * b.x + a.y * b.y) + (a.z * b.z + a.w * b.w); }

KERNEL(delta_net, 2) {
  launch_next();
  if (args.grid.is_padding()) return await_previous_grid();
  const SpanInfo span = args.spans[args.grid.block_z()];
  if (!span.rows) return;
  const int head = args.grid.block_y(), within = threadIdx.x / 8, column = args.grid.block_x() * COLUMNS + within, part = threadIdx.x % 8;
  auto state_in = [&](int slot) { return (float4*)(args.state + ((u64(slot) * args.grid.y + head) * VALUE_DIM + column) * KEY_DIM) + part; };
  float4 state[QUADS];
  UNROLL for (int i = 0; i < QUADS; i++) state[i] = span.state_from < 0 ? float4{} : __ldcg(state_in(span.state_from) + 8 * i);
  pdl_wait(args.timestamp);

  float2 gates;  // Thread i carries those of token i of the next stage.
  auto fetch = [&](int start, int turn) {
    const int count = min(STAGE_TOKENS, span.rows - start), row = span.first_row + start;
    request(args, (Token*)shared_memory + turn * STAGE_TOKENS, row, count);
    if (int(threadIdx.x) < count) gates = {args.log_decay.row(row + threadIdx.x)[head], args.beta.row(row + threadIdx.x)[head]};
  };
  fetch(0, 0);
  ROLLED for (int start = 0, turn = 0; start < span.rows; start += STAGE_TOKENS, turn ^= 1) {
    Token* stage = (Token*)shared_memory + turn * STAGE_TOKENS;
    const int count = min(STAGE_TOKENS, span.rows - start);
    if (int(threadIdx.x) < count) stage[threadIdx.x].decay = __expf(gates.x), stage[threadIdx.x].beta = gates.y;
    await_own_copies();
    __syncthreads();
    if (start + STAGE_TOKENS < span.rows) fetch(start + STAGE_TOKENS, turn ^ 1);

    for (int i = 0; i < count; i++) {
      const Token& token = stage[i];
      float4 key[QUADS];
      float recalled = 0, read = 0;
      UNROLL for (int q = 0; q < QUADS; q++) recalled += dot(key[q] = ((const float4*)token.key)[8 * q + part], state[q]);
      const float decay = token.decay, delta = token.beta * (token.value[within] - decay * across_lanes<Add, 1, 8>(recalled));
      UNROLL for (int q = 0; q < QUADS; q++) {
        float4& s = state[q];
        s = {s.x * decay + key[q].x * delta, s.y * decay + key[q].y * delta, s.z * decay + key[q].z * delta, s.w * decay + key[q].w * delta};
        read += dot(((const float4*)token.query)[8 * q + part], s);
      }
      read = across_lanes<Add, 1, 8>(read);
      if (!part) args.out.row(span.first_row + start + i)[head * VALUE_DIM + column] = read;
    }
  }
  UNROLL for (int i = 0; i < QUADS; i++) state_in(span.state_to)[8 * i] = state[i];
}
