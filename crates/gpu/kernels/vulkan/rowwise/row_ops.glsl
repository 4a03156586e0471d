// What generated row programs are made of.
//
// A row is an array of vec4 in each thread, whose element `v` has the values from `i` on. Values past the
// row's width are anything. A view is a pair of generated functions, which give a value by its index, and the
// four from a multiple of four.
#pragma once

RowInfo info;

#define VECS(width) CEIL_DIV(width, 4 * THREADS)
#define EACH(width) \
  UNROLL            \
  for (uint v = 0, i = 4 * thread; v < VECS(width); v++, i += 4 * THREADS)
// The same for each value that exists, which is component `c` and has the index `j`.
#define EACH_VALUE(width)                  \
  EACH(width) UNROLL                       \
  for (uint c = 0, j = i; c < 4; c++, j++) \
    if (j < width)

// ---- Scratch. It is shared memory while that lasts, and then global memory. ----

shared float scratch_floats[MAX(SCRATCH_FLOATS, 1)];

struct Scratch {
  bool is_global;
  uint offset;
  u64 address;
};
float get(const Scratch from, uint i) {
  return from.is_global ? CoherentFloats(from.address).at[i] : scratch_floats[from.offset + i];
}
void put(const Scratch to, uint i, float value) {
  if (to.is_global) CoherentFloats(to.address).at[i] = value;
  else scratch_floats[to.offset + i] = value;
}
// Lets all threads read what they have put.
void publish(const Scratch scratch) {
  if (scratch.is_global) groupMemoryBarrier();
  barrier();
}

// ---- Reductions ----

const bool SUM = false, MAXIMUM = true;
#define LOWEST -3.4028234e38

float identity(const bool op) { return op ? LOWEST : 0; }
float apply(const bool op, float a, float b) { return op ? max(a, b) : a + b; }

// Of those of the values from `i` on that exist.
float fold(const bool op, vec4 x, uint i, uint width) {
  x = mix(vec4(identity(op)), x, lessThan(i + uvec4(0, 1, 2, 3), uvec4(width)));
  return apply(op, apply(op, x.x, x.y), apply(op, x.z, x.w));
}
float fold(const bool op, const Scratch from, uint first, uint count) {
  float total = get(from, first);
  for (uint i = 1; i < count; i++) total = apply(op, total, get(from, first + i));
  return total;
}
float reduce_block(const bool op, float x, const Scratch scratch) {
  x = op ? subgroupMax(x) : subgroupAdd(x);
  if (SUBGROUPS == 1) return x;
  if (gl_SubgroupInvocationID == 0) put(scratch, gl_SubgroupID, x);
  publish(scratch);
  return fold(op, scratch, 0, SUBGROUPS);
}

// The value of the thread whose number differs in this bit, which is below 32. The whole block must call it.
shared float exchanged[SUBGROUP < 32 ? THREADS : 1];
float neighbours(float x, const uint bit) {
  if (bit < SUBGROUP || SUBGROUP >= 32) return subgroupShuffleXor(x, bit);
  barrier();
  exchanged[thread % exchanged.length()] = x;
  barrier();
  return exchanged[(thread ^ bit) % exchanged.length()];
}
float reduce_lanes(const bool op, float x, const uint lanes) {
  UNROLL
  for (uint bit = 1; bit < lanes; bit *= 2) x = apply(op, x, neighbours(x, bit));
  return x;
}

// The Walsh-Hadamard transform of every `size` values.
vec4 hadamard(vec4 x, const uint size) {
  if (size > 1) x = x.yxwz + vec4(1, -1, 1, -1) * x;
  if (size > 2) x = x.zwxy + vec4(1, 1, -1, -1) * x;
  UNROLL
  for (uint bit = 1; bit < size / 4; bit *= 2) {
    UNROLL
    for (uint c = 0; c < 4; c++) x[c] = neighbours(x[c], bit) + ((thread & bit) != 0 ? -x[c] : x[c]);
  }
  return x;
}

// Keys are integers that sort like the scores, with NaN somewhere among them. No score has the key 0.
uint key_of(float score) {
  const uint bits = floatBitsToUint(score);
  return bits == ~0u ? 1 : bits > 1u << 31 ? ~bits : bits | 1u << 31;
}
// Sets `result` to the indices of the K largest of COUNT scores, largest first. Ties go to the lower index.
#define TOP_K(result, COUNT, K, scores)                                                            \
  if (4 * SUBGROUP * gl_SubgroupID < K) {                                                          \
    uint keys[CEIL_DIV(COUNT, SUBGROUP)];                                                          \
    UNROLL                                                                                         \
    for (uint n = 0, j = gl_SubgroupInvocationID; n < keys.length(); n++, j += SUBGROUP)           \
      keys[n] = j < COUNT ? key_of(scores(j)) : 0;                                                 \
    NO_UNROLL                                                                                      \
    for (uint rank = 0; rank < K; rank++) {                                                        \
      uint best = 0, index = 0;                                                                    \
      UNROLL                                                                                       \
      for (uint n = 0, j = gl_SubgroupInvocationID; n < keys.length(); n++, j += SUBGROUP)         \
        if (keys[n] > best) best = keys[n], index = j;                                             \
      const uint highest = subgroupMax(best), winner = subgroupMin(best == highest ? index : ~0u); \
      UNROLL                                                                                       \
      for (uint n = 0, j = gl_SubgroupInvocationID; n < keys.length(); n++, j += SUBGROUP)         \
        if (j == winner) keys[n] = 0;                                                              \
      EACH_VALUE(K) if (j == rank) result[v][c] = winner;                                          \
    }                                                                                              \
  }

// ---- Loads and stores ----

// From an aligned row of `width` floats.
vec4 load(u64 from, uint i, const uint width) {
  if (width % 4 == 0) return i < width ? Float4s(from).at[i / 4] : vec4(0);
  vec4 x;
  UNROLL
  for (uint c = 0; c < 4; c++) x[c] = i + c < width ? Floats(from).at[i + c] : 0;
  return x;
}
void store(vec4 x, u64 to, uint i, const uint width) {
  if (width % 4 == 0) {
    if (i < width) Float4s(to).at[i / 4] = x;
  } else {
    UNROLL
    for (uint c = 0; c < 4; c++)
      if (i + c < width) Floats(to).at[i + c] = x[c];
  }
}
// As f16, with heads of `dim` values that are `pitch` apart.
void store_f16(vec4 x, u64 to, uint i, const uint width, const uint dim, const uint pitch) {
  if (dim % 4 == 0) {
    if (i < width) Word2s(to).at[(i / dim * pitch + i % dim) / 4] = pack_half4(x);
  } else {
    UNROLL
    for (uint c = 0, j = i; c < 4; c++, j++)
      if (j < width) Halves(to).at[j / dim * pitch + j % dim] = uint16_t(pack_half2(vec2(x[c], 0)));
  }
}
// Completes a row of an operand: its scale, and the zeros after each head.
void finish_operand(Operand to, float scale, const uint heads, const uint dim, const uint pitch) {
  if (to.scales != 0 && thread == 0) Floats(to.scales).at[block.x] = scale;
  const uint padding = max(pitch - dim, 1);
  for (uint i = thread; i < heads * (pitch - dim); i += THREADS)
    Halves(row_of(to, block.x, heads * pitch)).at[i / padding * pitch + dim + i % padding] = uint16_t(0);
}

// ---- RoPE and the KV cache, whose layout is that of cuda/rowwise/row_ops.cuh ----

// Leaves the position's cosines in scratch, followed by its sines.
void rope_cos_sin(u64 frequencies, const uint pairs, float magnitude, const Scratch scratch) {
  for (uint pair = thread; pair < pairs; pair += THREADS) {
    // A driver's sine is accurate only near zero. The first part of 2 pi is so short that its product is
    // exact.
    precise const float angle = info.position * Floats(frequencies).at[pair];
    precise const float periods = roundEven(angle * 0.159154943);
    precise const float reduced = fma(periods, -1.9353072e-3, fma(periods, -6.28125, angle));
    put(scratch, pair, cos(reduced) * magnitude), put(scratch, pairs + pair, sin(reduced) * magnitude);
  }
  publish(scratch);
}

// The row's entry for the first KV head.
u64 cache_entry(u64 cache, PageTable pages, const uint kv_heads, const uint len, const uint scales) {
  const u64 before = page_of(pages, info.table, info.position) * kv_heads * PAGE_TOKENS;
  return cache + 2 * ((before + info.position % PAGE_TOKENS) * len + before * scales);
}

// Rounds to bf16, and gives that the range of an operand.
vec4 as_bf16(vec4 x) {
  const uvec4 bits = floatBitsToUint(x), rounded = bits + 0x7fff + (bits >> 16 & 1u) & 0xffff0000u;
  return mix(uintBitsToFloat(rounded), x, isnan(x)) / OPERAND_SCALE;
}

// Vulkan's division may be two bits off, which would round a tie the other way.
float quotient(float a, float b) {
  precise const float first = a / b, corrected = first + fma(-first, b, a) / b;
  return corrected;
}

// Appends Q8_0 or Q4_0 quants, of which eight lanes hold a block. Values saturate so that they can be
// dequantized to f16.
void append_quantized(vec4 x, const uint bits, u64 entry, uint i, const uint width, const uint dim,
                      const uint len, const uint scales, const uint start, const uint first_scale) {
  const float amax = lanes_max(fold(MAXIMUM, abs(x), 0, 4), 8), limited = min(amax, 127 * 512);
  // In Q4_0 the first value of that magnitude becomes -8. Its sign is the low bit of the largest rank.
  float rank = 0;
  UNROLL
  for (int c = 3; c >= 0; c--)
    if (abs(x[c]) == amax) rank = 2 * (8 - thread % 8) + uint(x[c] < 0);
  const float scale =
      bits == 8 ? quotient(limited, 127) : limited / (uint(lanes_max(rank, 8)) % 2 != 0 ? 8 : -8);
  precise const vec4 scaled = x * (scale != 0 ? quotient(1, scale) : 0);
  const uvec4 quants = uvec4(bits == 8 ? 128 + sign(scaled) * min(floor(abs(scaled) + 0.5), 127)
                                       : clamp(floor(scaled + 8.5), 0, 15));
  const uint word = quants.x | quants.y << bits | quants.z << 2 * bits | quants.w << 3 * bits;
  if (i >= width) return;
  const uint column = i % dim, slot = info.position % PAGE_TOKENS;
  const u64 head = entry + 2 * (i / dim * PAGE_TOKENS * (len + scales));
  if (bits == 8) Words(head + 2 * start).at[column / 4] = word;
  else Halves(head + 2 * start).at[column / 4] = uint16_t(word);
  if (column % 32 == 0)
    Halves(head).at[(PAGE_TOKENS - slot) * len + (first_scale + column / 32) * PAGE_TOKENS + slot] =
        uint16_t(pack_half2(vec2(scale, 0)));
}
