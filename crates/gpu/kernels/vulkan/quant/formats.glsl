// The block types. `fetch` loads what a group of a packed tile needs, and `decode` turns that into its 16
// weights times `gain`. The two are apart so that other work can hide the loads. dacapo_gguf describes each
// type's bytes, and layout.glsl where they are.
//
// The includer defines Tile, vector_at and half_at, and the whole block calls prepare_format first.
#pragma once

struct Group {
  uvec4 quants, high, scales;
  uint unit;
};

uint byte_at(Tile tile, uint offset) { return half_at(tile, offset & ~1u) >> offset % 2 * 8 & 255u; }
uint word_at(Tile tile, uint offset) { return half_at(tile, offset) | half_at(tile, offset + 2) << 16; }
uint word_of(uvec4 words, uint i) {
  return i < 2 ? (i == 0 ? words.x : words.y) : i == 2 ? words.z : words.w;
}
uint byte_of(uvec4 bytes, uint i) { return word_of(bytes, i / 4) >> i % 4 * 8 & 255u; }

// These give a level in each of 16 bytes.
uvec4 nibbles(uvec4 bytes, uint which) { return bytes >> which % 2 * 4 & 0x0f0f0f0fu; }
uvec4 bit_pairs(uvec4 bytes, uint which) { return bytes >> which % 4 * 2 & 0x03030303u; }
uvec4 bits(uvec4 bytes, uint which) { return bytes >> which & 0x01010101u; }
uvec4 spread_bits(uint mask) { return (uvec4(mask) >> uvec4(0, 4, 8, 12) & 15u) * 0x00204081u & 0x01010101u; }

// scale * level + offset.
mat4 linear(uvec4 levels, float scale, float offset) {
  mat4 weights;
  UNROLL
  for (uint i = 0; i < 4; i++) weights[i] = bytes_plus_1024(levels[i]) * scale + (offset - 1024 * scale);
  return weights;
}
mat4 centred(uvec4 levels, float scale, float middle) { return linear(levels, scale, -middle * scale); }

float e4m3_magnitude(uint bits) {
  return (bits & 0x78u) == 0 ? (bits & 7u) / 512. : uintBitsToFloat(((bits & 127u) << 20) + (120u << 23));
}

#ifdef TABLE
shared float table[16];
void prepare_format() {
  const float VALUES[16] = {TABLE};
  if (thread < 16) table[thread] = VALUES[thread];
  barrier();
}
mat4 looked_up(uvec4 levels, float scale) {
  mat4 weights;
  UNROLL
  for (uint i = 0; i < 16; i++) weights[i / 4][i % 4] = scale * table[levels[i / 4] >> i % 4 * 8 & 15u];
  return weights;
}
#else
void prepare_format() {}
#endif

#ifdef CODEBOOK
// Each word is four signed values.
const uint ENTRIES[] = {CODEBOOK};

// The twin of Field::read. A field is its span, width, start, step and period.
uint read_field(Tile tile, uint weight, uint span, uint width, uint start, uint step, uint period) {
  const uint number = weight / span, bit = start + number / 4 * period + number % 4 * step;
  uint word = half_at(tile, bit / 16 * 2);
  if (bit % 16 + width > 16) word |= half_at(tile, bit / 16 * 2 + 2) << 16;
  return word >> bit % 16 & (1u << width) - 1;
}

// The four values from `weight` on, each plus 128.
uint coded_levels(Tile tile, uint weight) {
  const uint index = read_field(tile, weight, INDEX) | read_field(tile, weight, INDEX_HIGH) << INDEX_WIDTH;
  const uint levels = ENTRIES[(index * INDEX_SPAN + weight % INDEX_SPAN) / 4] ^ 0x80808080u;
  uint signs = read_field(tile, weight, SIGNS);
  if (SIGNS_WIDTH == 1) return signs == 0 ? levels + 0x01010101u : levels - 0x01010101u;
  if (SIGNS_WIDTH == 7) signs |= uint(bitCount(signs)) << 7;
  const uint negated = spread_bits(signs >> weight % 8).x;
  return (levels ^ 255 * negated) + negated;
}
#endif

Group fetch(Tile tile, uint g) {
  Group group = Group(uvec4(0), uvec4(0), uvec4(0), 0);
#if IS_FLOAT
  group.quants = vector_at(tile, 2 * g), group.high = vector_at(tile, 2 * g + 1);
#elif defined(FORMAT_F8E4M3)
  group.quants = vector_at(tile, g);
#elif defined(FORMAT_Q8_0)
  group.quants = vector_at(tile, g), group.unit = half_at(tile, 64 + g / 2 * 2);
#elif defined(FORMAT_Q4_0) || defined(FORMAT_IQ4NL)
  group.quants = vector_at(tile, g / 2), group.unit = half_at(tile, 32 + g / 2 * 2);
#elif defined(FORMAT_Q4_1)
  group.quants = vector_at(tile, g / 2), group.unit = word_at(tile, 32 + g / 2 * 4);
#elif defined(FORMAT_Q5_0)
  group.quants = vector_at(tile, g / 2), group.unit = half_at(tile, 32 + g / 2 * 6);
  group.high.x = half_at(tile, 34 + g / 2 * 6 + g % 2 * 2);
#elif defined(FORMAT_Q5_1)
  group.quants = vector_at(tile, g / 2), group.unit = word_at(tile, 32 + g / 2 * 8);
  group.high.x = half_at(tile, 36 + g / 2 * 8 + g % 2 * 2);
#elif defined(FORMAT_Q4K)
  group.scales = vector_at(tile, 0), group.quants = vector_at(tile, 1 + g / 4 * 2 + g % 2);
#elif defined(FORMAT_Q5K)
  group.scales = vector_at(tile, 0), group.high = vector_at(tile, 1 + g % 2);
  group.quants = vector_at(tile, 3 + g / 4 * 2 + g % 2);
#elif defined(FORMAT_Q6K)
  group.quants = vector_at(tile, g / 8 * 4 + g % 4), group.high = vector_at(tile, 8 + g / 8 * 2 + g % 2);
  group.scales = vector_at(tile, 12), group.unit = half_at(tile, 208);
#elif defined(FORMAT_Q2K)
  group.scales = vector_at(tile, 0), group.quants = vector_at(tile, 1 + g / 8 * 2 + g % 2);
  group.unit = word_at(tile, 80);
#elif defined(FORMAT_Q3K)
  group.high = vector_at(tile, g % 2), group.quants = vector_at(tile, 2 + g / 8 * 2 + g % 2);
  group.scales.xy = uvec2(byte_at(tile, 96 + g % 8), byte_at(tile, 104 + g % 4));
  group.unit = half_at(tile, 108);
#elif defined(FORMAT_IQ4XS)
  group.quants = vector_at(tile, g / 2), group.unit = half_at(tile, 128);
  group.scales.xy = uvec2(half_at(tile, 132 + g / 8 * 2), half_at(tile, 130));
#elif defined(FORMAT_MXFP4)
  group.quants = vector_at(tile, g / 2), group.unit = byte_at(tile, 32 + g / 2);
#elif defined(FORMAT_NVFP4)
  group.quants = vector_at(tile, g / 2), group.unit = byte_at(tile, 32 + g);
#elif defined(FORMAT_Q1_0) || defined(FORMAT_Q2_0)
  group.quants = vector_at(tile, 0), group.unit = half_at(tile, 16);
#elif defined(CODEBOOK)
  UNROLL
  for (uint i = 0; i < 4; i++) {
    group.quants[i] = coded_levels(tile, 16 * g + 4 * i);
    group.unit |= read_field(tile, 64 * i, UNIT) << 4 * i;
  }
  group.scales.x = read_field(tile, 16 * g, SCALE);
#else
#error "this block type has no shader"
#endif
  return group;
}

mat4 decode(Group group, uint g, float gain) {
  const uvec4 quants = group.quants, scales = group.scales;
  const vec2 units = unpackHalf2x16(group.unit) * gain;
#if IS_FLOAT
  return gain * mat4(unpack_half4(quants.xy), unpack_half4(quants.zw), unpack_half4(group.high.xy),
                     unpack_half4(group.high.zw));
#elif defined(FORMAT_F8E4M3)
  mat4 weights;
  UNROLL
  for (uint i = 0; i < 16; i++)
    weights[i / 4][i % 4] = e4m3_magnitude(byte_of(quants, i)) * (byte_of(quants, i) < 128 ? gain : -gain);
  return weights;
#elif defined(FORMAT_Q8_0)
  return centred(quants ^ 0x80808080u, units.x, 128);
#elif defined(FORMAT_Q4_0)
  return centred(nibbles(quants, g), units.x, 8);
#elif defined(FORMAT_Q4_1)
  return linear(nibbles(quants, g), units.x, units.y);
#elif defined(FORMAT_Q5_0)
  return centred(nibbles(quants, g) | spread_bits(group.high.x) << 4, units.x, 16);
#elif defined(FORMAT_Q5_1)
  return linear(nibbles(quants, g) | spread_bits(group.high.x) << 4, units.x, units.y);
#elif defined(FORMAT_Q4K) || defined(FORMAT_Q5K)
  const uvec3 bytes = scales.yzw >> g / 2 % 4 * 8;
  const uvec2 parts = g < 8 ? bytes.xy & 63u : uvec2(bytes.z, bytes.z >> 4) & 15u | bytes.xy >> 2 & 48u;
  const vec2 factors = unpackHalf2x16(scales.x) * gain * vec2(parts);
  return linear(nibbles(quants, g / 2) | bits(group.high, g / 2) << 4, factors.x, -factors.y);
#elif defined(FORMAT_Q6K)
  const float scale = units.x * (int(byte_of(scales, g) << 24) >> 24);
  return centred(nibbles(quants, g / 4) | bit_pairs(group.high, g / 2) << 4, scale, 32);
#elif defined(FORMAT_Q2K)
  const uint both = byte_of(scales, g);
  return linear(bit_pairs(quants, g / 2), units.x * (both & 15u), -units.y * (both >> 4));
#elif defined(FORMAT_Q3K)
  const uint scale = scales.x >> g / 8 * 4 & 15u | (scales.y >> g / 4 * 2 & 3u) << 4;
  return centred(bit_pairs(quants, g / 2) | bits(group.high, g / 2) << 2, units.x * (int(scale) - 32), 4);
#elif defined(FORMAT_IQ4NL)
  return looked_up(nibbles(quants, g), units.x);
#elif defined(FORMAT_IQ4XS)
  const uint scale = scales.x >> g / 2 % 4 * 4 & 15u | (scales.y >> g / 2 * 2 & 3u) << 4;
  return looked_up(nibbles(quants, g), units.x * (int(scale) - 32));
#elif defined(FORMAT_MXFP4)
  return looked_up(nibbles(quants, g), uintBitsToFloat(max(group.unit, 1u) - 1 << 23) * gain);
#elif defined(FORMAT_NVFP4)
  const uvec2 own = g % 2 == 0 ? quants.xy : quants.zw;
  return looked_up(uvec4(own, own >> 4), group.unit == 127 ? 0 : e4m3_magnitude(group.unit) / 2 * gain);
#elif defined(FORMAT_Q1_0)
  return centred(spread_bits(word_of(quants, g / 2) >> g % 2 * 16), 2 * units.x, 0.5);
#elif defined(FORMAT_Q2_0)
  const uvec4 bytes = uvec4(word_of(quants, g)) >> uvec4(0, 8, 16, 24) & 255u;
  return centred((bytes | bytes << 6 | bytes << 12 | bytes << 18) & 0x03030303u, units.x, 1);
#else
  return centred(quants, FACTOR * units.x * (2 * scales.x + 1), 128);
#endif
}
