// The GEMV's arithmetic in dot products of bytes, which take the weights' levels as they are.
//
// Each group of the input becomes integers of 16 bits with a scale, and a level is multiplied by both of
// their bytes. Neighbouring threads have rows of the same step, so each converts a part of it for all.
#pragma once

const uint SHARERS = MIN(SUBGROUP, 16), STEP_VECTORS = K_STEP / 8;
const uint OWN_VECTORS = CEIL_DIV(STEP_VECTORS, SHARERS);

// Eight inputs: their high bytes in xy, and their low bytes in zw. Both are signed.
shared uvec4 input_bytes[OWN_VECTORS * THREADS];
// A group's scale, and the sum of its inputs.
shared vec2 input_groups[OWN_VECTORS * THREADS / 2];

// The high and the low bytes of four values, whose magnitudes times `factor` are below 2^14.
uvec2 bytes_of(vec4 x, float factor) {
  // Adding 1.5 * 2^23 leaves an integer in the low bits. The 128 carries what makes the low byte signed.
  const uvec4 bits = floatBitsToUint(fma(x, vec4(factor), vec4(12582912 + 128)));
  const uvec2 pairs = bitfieldInsert(bits.xy, bits.zw, 16, 16);
  return uvec2(pairs.x >> 8 & 0x00ff00ffu | pairs.y & 0xff00ff00u,
               (pairs.x & 0x00ff00ffu | pairs.y << 8 & 0xff00ff00u) ^ 0x80808080u);
}

void convert_inputs(ConstWord4s inputs, uint first_vector, uint first_slot) {
  UNROLL
  for (uint i = 0, at = thread % SHARERS; i < OWN_VECTORS; i++, at += SHARERS) {
    const uvec4 halves = inputs.at[first_vector + at % STEP_VECTORS];
    const vec4 left = unpack_half4(halves.xy), right = unpack_half4(halves.zw);
    const float scale = operand_scale(lanes_max(max(amax_of(left), amax_of(right)), 2)) / 8;
    const uvec2 first = bytes_of(left, inverse_power(scale)), second = bytes_of(right, inverse_power(scale));
    input_bytes[first_slot + at] = uvec4(first.x, second.x, first.y, second.y);
    const float sum = lanes_sum(dot(left + right, vec4(1)), 2);
    if (at % 2 == 0) input_groups[(first_slot + at) / 2] = vec2(scale, sum);
  }
}

int dot_bytes(uvec4 a, uvec4 b, int total) {
  UNROLL
  for (uint i = 0; i < 4; i++) total += dotPacked4x8EXT(int(a[i]), int(b[i]));
  return total;
}

void multiply_step(bool has_step, Group groups[STEP_GROUPS], uint first_group, ConstWord4s inputs,
                   inout vec2 sums[TOKENS]) {
  const uint first_slot = thread / SHARERS * SHARERS * OWN_VECTORS;
  UNROLL
  for (uint token = 0; token < TOKENS; token++) {
    convert_inputs(inputs, token * INPUT_PITCH, first_slot);
    subgroupBarrier();
    UNROLL
    for (uint i = 0; i < STEP_GROUPS; i++) {
      const Levels levels = signed_levels(groups[i], GroupIndex(first_group, i, STEP_GROUPS));
      const uvec4 left = input_bytes[first_slot + 2 * i], right = input_bytes[first_slot + 2 * i + 1];
      const int high = dot_bytes(levels.bytes, uvec4(left.xy, right.xy), 0);
      const int total = dot_bytes(levels.bytes, uvec4(left.zw, right.zw), high << 8);
      const vec2 group = input_groups[first_slot / 2 + i];
      if (has_step)
        sums[token] = fma(vec2(levels.scale, levels.offset), vec2(total * group.x, group.y), sums[token]);
    }
    subgroupBarrier();
  }
}
