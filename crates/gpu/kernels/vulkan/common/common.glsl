// Shared by all shaders: memory by address, the twins of the structures in cuda/common/common.cuh, and small
// arithmetic functions.
//
// A shader's constants are macros, of which booleans are 0 or 1. Besides those that its first lines list, it
// has THREADS, SUBGROUP (the size of one), COOPERATIVE, PACKED_HALVES, INTEGER_DOTS, ROUNDS_TO_EVEN and
// UNROLLS. `args.h` is generated, and declares `args`.
#pragma once
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_arithmetic : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require
#if COOPERATIVE
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#endif
#if COOPERATIVE || PACKED_HALVES
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif
#if INTEGER_DOTS
#extension GL_EXT_integer_dot_product : require
#endif

#if ROUNDS_TO_EVEN
// Otherwise some drivers round to f16 towards zero. The numbers are those of RoundingModeRTE.
#extension GL_EXT_spirv_intrinsics : require
spirv_execution_mode(capabilities = [4467], 4462, 16);
#endif

layout(local_size_x = THREADS) in;

#define u64 uint64_t
#if UNROLLS
#define UNROLL [[unroll]]
#else
#define UNROLL [[dont_unroll]]
#endif
#define NO_UNROLL [[dont_unroll]]
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// Threads are numbered by subgroup, as Vulkan does not promise that their own ids are.
#define thread (gl_SubgroupID * SUBGROUP + gl_SubgroupInvocationID)
#define block gl_WorkGroupID
#define SUBGROUPS (THREADS / SUBGROUP)

const int PAGE_TOKENS = 16;
const float LOG2_E = 1.44269504;

// ---- Memory. A pointer is a u64, which one of these turns into an array. ----

#define POINTER(bytes) layout(buffer_reference, std430, buffer_reference_align = bytes)
#define ARRAY(name, type, bytes, access) \
  POINTER(bytes) access buffer name { type at[]; }
ARRAY(Halves, uint16_t, 2, );
ARRAY(Words, uint, 4, );
ARRAY(Ints, int, 4, );
ARRAY(Floats, float, 4, );
ARRAY(Word2s, uvec2, 8, );
ARRAY(Word4s, uvec4, 16, );
ARRAY(Float4s, vec4, 16, );
// For what the launch does not write.
ARRAY(ConstHalves, uint16_t, 2, readonly);
ARRAY(ConstWord2s, uvec2, 8, readonly);
ARRAY(ConstWord4s, uvec4, 16, readonly);
// For what other threads of the launch write.
ARRAY(CoherentWords, uint, 4, coherent);
ARRAY(CoherentFloats, float, 4, coherent);
ARRAY(CoherentFloat4s, vec4, 16, coherent);

struct RowInfo {
  int token, position, table, span, token_row;
};
struct SpanInfo {
  int first_row, rows, position, table, state_from, state_to;
};
ARRAY(RowInfos, RowInfo, 4, );
ARRAY(SpanInfos, SpanInfo, 4, );

struct PageTable {
  u64 pages;
  int pools;
};
u64 page_of(PageTable pages, int table, uint position) {
  return Words(pages.pages).at[table + position / PAGE_TOKENS * pages.pools];
}

struct F32Rows {
  u64 first;
  int stride;
};
u64 row_of(F32Rows rows, uint row) { return rows.first + u64(row) * uint(4 * rows.stride); }

// An operand is plain rows of f16 here, whatever its `shift`. Without scales, it holds its values divided by
// OPERAND_SCALE.
const float OPERAND_SCALE = 16;
struct Operand {
  u64 values, scales;
  int shift;
};
u64 row_of(Operand operand, uint row, uint width) { return operand.values + u64(row) * (2 * width); }
float scale_of(Operand operand, uint row) {
  // lavapipe makes a uniform load even in a branch that is not taken, so the address is never null.
  const float stored = Floats(operand.scales != 0 ? operand.scales : operand.values).at[row];
  return operand.scales != 0 ? stored : OPERAND_SCALE;
}

// The f32 `values` if they are not null, or else the next GEMM's operand.
struct Output {
  Operand operand;
  u64 values;
};

// Each argument takes eight bytes, so a float is the `x` of a vec2.
struct SegmentData {
  u64 tiles, inverse_scales;
  Output result;
  vec2 cap;
  u64 gate_biases, up_biases;
  vec2 gate_ceiling, inner_scale, outer_scale, up_floor, up_ceiling, up_offset;
};

#include "args.h"

// ---- Arithmetic ----

// It saturates, and keeps a NaN.
uint pack_half2(vec2 x) { return packHalf2x16(mix(x, sign(x) * 65504, greaterThan(abs(x), vec2(65504)))); }
uvec2 pack_half4(vec4 x) { return uvec2(pack_half2(x.xy), pack_half2(x.zw)); }
vec4 unpack_half4(uvec2 x) { return vec4(unpackHalf2x16(x.x), unpackHalf2x16(x.y)); }
float unpack_half(uint x) { return unpackHalf2x16(x).x; }
// Four bytes as 1024 + byte. That is an f16 with 0x64 above the byte, which converts faster than an integer.
vec4 bytes_plus_1024(uint bytes) {
  return unpack_half4(uvec2(bytes, bytes >> 8) & 0x00ff00ffu | 0x64006400u).xzyw;
}

float amax_of(vec4 x) { return max(max(abs(x.x), abs(x.y)), max(abs(x.z), abs(x.w))); }
// The largest power of two that does not exceed x, and the reciprocal of such a power.
float floor_power(float x) { return uintBitsToFloat(floatBitsToUint(x) & 0x7f800000u); }
float inverse_power(float power) { return uintBitsToFloat(0x7f000000u - floatBitsToUint(power)); }
// What brings a row's largest magnitude to between 2^10 and 2^11.
float operand_scale(float amax) { return floor_power(max(amax, 1e-18)) / 1024; }

vec4 sigmoid(vec4 x) { return 1 / (1 + exp2(mix(x * -LOG2_E, vec4(126), lessThan(x, vec4(-87))))); }
vec4 silu(vec4 x) { return x * sigmoid(x); }
vec4 gelu(vec4 x) { return x * sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x)); }
// The polynomial is the graph's NORMAL_LOGIT.
vec4 gelu_erf(vec4 x) {
  const vec4 square = x * x;
  vec4 p = (3.618728e-9 * square - 2.672938e-7) * square + 7.946228e-6;
  p = (p * square - 1.1055589e-4) * square - 6.590949e-5;
  return x * sigmoid(x * ((p * square + 7.266782e-2) * square + 1.595769));
}
// GLSL has no log1p, and its logarithm is inexact near 1.
vec4 softplus(vec4 x) {
  const vec4 e = exp(min(x, 20)), series = e * (1 - e * (0.5 - e * (1. / 3 - e * 0.25)));
  return mix(x, mix(log(1 + e), series, lessThan(e, vec4(0.03))), lessThanEqual(x, vec4(20)));
}
// Some drivers' tanh overflows.
vec4 capped(vec4 x, float cap) { return cap * (2 * sigmoid(x * (2 / cap)) - 1); }
// Not max and min, which would hide a NaN.
vec4 at_least(vec4 x, float bound) { return mix(x, vec4(bound), lessThan(x, vec4(bound))); }
vec4 at_most(vec4 x, float bound) { return mix(x, vec4(bound), greaterThan(x, vec4(bound))); }

// These reduce over neighbouring lanes, whose count is a power of two and at most eight.
float lanes_sum(float x, const uint lanes) {
  UNROLL
  for (uint bit = 1; bit < lanes; bit *= 2) x += subgroupShuffleXor(x, bit);
  return x;
}
float lanes_max(float x, const uint lanes) {
  UNROLL
  for (uint bit = 1; bit < lanes; bit *= 2) x = max(x, subgroupShuffleXor(x, bit));
  return x;
}
