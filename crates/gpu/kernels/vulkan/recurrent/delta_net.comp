// The gated delta rule in its recurrent form. For each token:
//   S = decay * S + k (beta * (v - decay * S^T k))^T
//   out = S^T q
// Without DELTA_RULE the term S^T k is left out, which gives Mamba-2's selective scan.
//
// Grid:  (blocks of value columns, value heads, spans).
// Block: eight lanes hold one value column of S in registers. The inputs pass through shared memory, and the
//        next stage is on its way into registers meanwhile.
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

const uint OWN_QUADS = CEIL_DIV(STAGE_TOKENS * KEY_QUADS, THREADS);
const uint OWN_VALUES = CEIL_DIV(STAGE_TOKENS * COLUMNS, THREADS);
vec4 next_queries[OWN_QUADS], next_keys[OWN_QUADS];
float next_values[OWN_VALUES];
vec2 next_gates;

// Rows past the `last` repeat it.
void fetch_stage(uint first_row, uint last) {
  const uint head = block.y, first_quad = head / KEY_RUN % KEY_HEADS * KEY_QUADS;
  UNROLL
  for (uint i = 0, item = thread; i < OWN_QUADS; i++, item += THREADS) {
    const uint row = min(first_row + item / KEY_QUADS, last), at = first_quad + item % KEY_QUADS;
    next_queries[i] = Float4s(row_of(args.queries, row)).at[at];
    next_keys[i] = Float4s(row_of(args.keys, row)).at[at];
  }
  UNROLL
  for (uint i = 0, item = thread; i < OWN_VALUES; i++, item += THREADS) {
    const uint at = head * VALUE_DIM + block.x * COLUMNS + item % COLUMNS;
    next_values[i] = Floats(row_of(args.values, min(first_row + item / COLUMNS, last))).at[at];
  }
  const uint row = min(first_row + thread % STAGE_TOKENS, last);
  next_gates = vec2(Floats(row_of(args.log_decay, row)).at[head], Floats(row_of(args.beta, row)).at[head]);
}

void store_stage() {
  UNROLL
  for (uint i = 0, item = thread; i < OWN_QUADS; i++, item += THREADS) {
    const uint token = item / KEY_QUADS, at = item % KEY_QUADS;
    if (token < STAGE_TOKENS) queries[token][at] = next_queries[i], keys[token][at] = next_keys[i];
  }
  UNROLL
  for (uint i = 0, item = thread; i < OWN_VALUES; i++, item += THREADS)
    if (item < STAGE_TOKENS * COLUMNS) values[item / COLUMNS][item % COLUMNS] = next_values[i];
  if (thread < STAGE_TOKENS) gates[thread] = vec2(exp(next_gates.x), next_gates.y);
}

vec4 state[VECS];
#define part (thread % 8)

// Returns the lane's part of the token's output.
float advance(uint token) {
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
  return dot(result, vec4(1));
}

// The thread's column.
Float4s state_in(int slot) {
  const u64 column = (u64(slot) * gl_NumWorkGroups.y + block.y) * VALUE_DIM + block.x * COLUMNS + thread / 8;
  return Float4s(args.state + column * (4 * KEY_DIM));
}

void main() {
  const SpanInfo span = SpanInfos(args.spans).at[block.z];
  if (span.rows == 0) return;
  const uint column = block.y * VALUE_DIM + block.x * COLUMNS + thread / 8;
  const uint last = span.first_row + span.rows - 1;
  fetch_stage(span.first_row, last);
  UNROLL
  for (uint i = 0; i < VECS; i++)
    state[i] = span.state_from < 0 ? vec4(0) : state_in(span.state_from).at[8 * i + part];

  // An output is summed during the next token, so that the two do not wait for each other's shuffles.
  float pending = 0;
  NO_UNROLL
  for (uint first_row = span.first_row; first_row <= last; first_row += STAGE_TOKENS) {
    store_stage();
    barrier();
    if (first_row + STAGE_TOKENS <= last) fetch_stage(first_row + STAGE_TOKENS, last);
    NO_UNROLL
    for (uint token = 0; token < min(STAGE_TOKENS, last + 1 - first_row); token++) {
      const float earlier = lanes_sum(pending, 8);
      pending = advance(token);
      const uint row = first_row + token;
      if (part == 0 && row > span.first_row) Floats(row_of(args.out_, row - 1)).at[column] = earlier;
    }
    barrier();
  }
  pending = lanes_sum(pending, 8);
  if (part == 0) Floats(row_of(args.out_, last)).at[column] = pending;
  UNROLL
  for (uint i = 0; i < VECS; i++) state_in(span.state_to).at[8 * i + part] = state[i];
}
