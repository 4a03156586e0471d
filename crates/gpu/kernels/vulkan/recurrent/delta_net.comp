// The gated delta rule in its recurrent form. For each token:
//   S = decay * S + k (beta * (v - decay * S^T k))^T
//   out = S^T q
// Without DELTA_RULE the term S^T k is left out, which gives Mamba-2's selective scan.
//
// Grid:  (blocks of value columns, value heads, spans).
// Block: eight lanes hold one value column of S in registers. The inputs pass through shared memory.
// Constants: DELTA_RULE, KEY_RUN (the neighbouring value heads that share a key head), KEY_HEADS, KEY_DIM,
//   VALUE_DIM, STAGE_TOKENS.
//
// A slot of state is [head][column][key].
#include "common/common.glsl"

const uint COLUMNS = THREADS / 8, VECS = KEY_DIM / 32, KEY_QUADS = KEY_DIM / 4;

shared vec4 queries[STAGE_TOKENS][KEY_QUADS], keys[STAGE_TOKENS][KEY_QUADS];
shared float values[STAGE_TOKENS][COLUMNS];
// The decay, and beta.
shared vec2 gates[STAGE_TOKENS];

void stage_tokens(uint first_row, uint count) {
  const uint head = block.y, first_quad = head / KEY_RUN % KEY_HEADS * KEY_QUADS;
  UNROLL
  for (uint i = 0, item = thread; i < CEIL_DIV(STAGE_TOKENS * KEY_QUADS, THREADS); i++, item += THREADS) {
    const uint token = item / KEY_QUADS, at = item % KEY_QUADS;
    if (token >= count) continue;
    queries[token][at] = Float4s(row_of(args.queries, first_row + token)).at[first_quad + at];
    keys[token][at] = Float4s(row_of(args.keys, first_row + token)).at[first_quad + at];
  }
  UNROLL
  for (uint i = 0, item = thread; i < CEIL_DIV(STAGE_TOKENS * COLUMNS, THREADS); i++, item += THREADS) {
    const uint token = item / COLUMNS, at = head * VALUE_DIM + block.x * COLUMNS + item % COLUMNS;
    if (token < count) values[token][item % COLUMNS] = Floats(row_of(args.values, first_row + token)).at[at];
  }
  if (thread < count)
    gates[thread] = vec2(exp(Floats(row_of(args.log_decay, first_row + thread)).at[head]),
                         Floats(row_of(args.beta, first_row + thread)).at[head]);
}

// The thread's column.
Float4s state_in(int slot) {
  const u64 column = (u64(slot) * gl_NumWorkGroups.y + block.y) * VALUE_DIM + block.x * COLUMNS + thread / 8;
  return Float4s(args.state + column * (4 * KEY_DIM));
}

void main() {
  const SpanInfo span = SpanInfos(args.spans).at[block.z];
  if (span.rows == 0) return;
  const uint part = thread % 8, column = block.y * VALUE_DIM + block.x * COLUMNS + thread / 8;
  vec4 state[VECS];
  UNROLL
  for (uint i = 0; i < VECS; i++)
    state[i] = span.state_from < 0 ? vec4(0) : state_in(span.state_from).at[8 * i + part];

  NO_UNROLL
  for (uint start = 0; start < span.rows; start += STAGE_TOKENS) {
    const uint count = min(STAGE_TOKENS, span.rows - start), first_row = span.first_row + start;
    stage_tokens(first_row, count);
    barrier();
    NO_UNROLL
    for (uint token = 0; token < count; token++) {
      vec4 key[VECS], retrieved = vec4(0), result = vec4(0);
      UNROLL
      for (uint i = 0; i < VECS; i++) key[i] = keys[token][8 * i + part], retrieved += key[i] * state[i];
      const float decay = gates[token].x, known = DELTA_RULE != 0 ? lanes_sum(dot(retrieved, vec4(1)), 8) : 0;
      const float delta = gates[token].y * (values[token][thread / 8] - decay * known);
      UNROLL
      for (uint i = 0; i < VECS; i++) {
        state[i] = state[i] * decay + key[i] * delta;
        result += queries[token][8 * i + part] * state[i];
      }
      const float total = lanes_sum(dot(result, vec4(1)), 8);
      if (part == 0) Floats(row_of(args.out_, first_row + token)).at[column] = total;
    }
    barrier();
  }

  UNROLL
  for (uint i = 0; i < VECS; i++) state_in(span.state_to).at[8 * i + part] = state[i];
}
