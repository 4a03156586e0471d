// The block types. `fetch` loads what a group of a packed tile needs, and `decode` turns that into its 16
// weights times `gain`. The two are apart so that other work can hide the loads. dacapo_gguf describes each
// type's bytes, and layout.glsl where they are. Most types decode through `levels_of`.
//
// The includer defines Tile, vector_at and half_at, and the whole block calls prepare_format first.
#pragma once

struct Group {
  uvec4 quants, high, scales;
  uint unit;
};

// Which of its tile's groups it is. A shader takes a `run` of them from a multiple of that on, and only
// `first` is not a constant. Kept apart, they let compilers fold shifts, and see what neighbouring groups
// have in common.
struct GroupIndex {
  uint first, offset, run;
};
// index / unit % count, and index / unit. The unit and the count are powers of two.
uint digit(GroupIndex g, const uint unit, const uint count) {
  return (unit * count <= g.run ? 0 : g.first / unit % count) + g.offset / unit % count;
}
uint digit(GroupIndex g, const uint unit) { return digit(g, unit, MAX(TILE_GROUPS / unit, 1)); }

uint byte_at(Tile tile, uint offset) { return half_at(tile, offset & ~1u) >> offset % 2 * 8 & 255u; }
uint word_at(Tile tile, uint offset) { return half_at(tile, offset) | half_at(tile, offset + 2) << 16; }
uint word_of(uvec4 words, uint i) {
  const uvec2 pair = mix(words.xy, words.zw, bvec2(i >= 2));
  return mix(pair.x, pair.y, i % 2 != 0);
}
uint byte_of(uvec4 bytes, GroupIndex g) { return word_of(bytes, digit(g, 4)) >> digit(g, 1, 4) * 8 & 255u; }

// These give a level in each of 16 bytes.
uvec4 nibbles(uvec4 bytes, uint which) { return bytes >> which * 4 & 0x0f0f0f0fu; }
uvec4 bit_pairs(uvec4 bytes, uint which) { return bytes >> which * 2 & 0x03030303u; }
uvec4 bits(uvec4 bytes, uint which) { return bytes >> which & 0x01010101u; }
uvec4 spread_bits(uint mask) { return (uvec4(mask) >> uvec4(0, 4, 8, 12) & 15u) * 0x00204081u & 0x01010101u; }

// A group whose weights are scale * level + offset. The levels are unsigned bytes.
struct Levels {
  uvec4 bytes;
  float scale, offset;
};
Levels centred(uvec4 levels, float scale, float middle) { return Levels(levels, scale, -middle * scale); }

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

Group fetch(Tile tile, GroupIndex g) {
  Group group = Group(uvec4(0), uvec4(0), uvec4(0), 0);
#if IS_FLOAT
  group.quants = vector_at(tile, 2 * digit(g, 1)), group.high = vector_at(tile, 2 * digit(g, 1) + 1);
#elif defined(FORMAT_F8E4M3)
  group.quants = vector_at(tile, digit(g, 1));
#elif defined(FORMAT_Q8_0)
  group.quants = vector_at(tile, digit(g, 1)), group.unit = half_at(tile, 64 + digit(g, 2) * 2);
#elif defined(FORMAT_Q4_0) || defined(FORMAT_IQ4NL)
  group.quants = vector_at(tile, digit(g, 2)), group.unit = half_at(tile, 32 + digit(g, 2) * 2);
#elif defined(FORMAT_Q4_1)
  group.quants = vector_at(tile, digit(g, 2)), group.unit = word_at(tile, 32 + digit(g, 2) * 4);
#elif defined(FORMAT_Q5_0)
  group.quants = vector_at(tile, digit(g, 2)), group.unit = half_at(tile, 32 + digit(g, 2) * 6);
  group.high.x = half_at(tile, 34 + digit(g, 2) * 6 + digit(g, 1, 2) * 2);
#elif defined(FORMAT_Q5_1)
  group.quants = vector_at(tile, digit(g, 2)), group.unit = word_at(tile, 32 + digit(g, 2) * 8);
  group.high.x = half_at(tile, 36 + digit(g, 2) * 8 + digit(g, 1, 2) * 2);
#elif defined(FORMAT_Q4K)
  group.scales = vector_at(tile, 0), group.quants = vector_at(tile, 1 + digit(g, 4) * 2 + digit(g, 1, 2));
#elif defined(FORMAT_Q5K)
  group.scales = vector_at(tile, 0), group.high = vector_at(tile, 1 + digit(g, 1, 2));
  group.quants = vector_at(tile, 3 + digit(g, 4) * 2 + digit(g, 1, 2));
#elif defined(FORMAT_Q6K)
  group.quants = vector_at(tile, digit(g, 8) * 4 + digit(g, 1, 4)),
  group.high = vector_at(tile, 8 + digit(g, 8) * 2 + digit(g, 1, 2));
  group.scales = vector_at(tile, 12), group.unit = half_at(tile, 208);
#elif defined(FORMAT_Q2K)
  group.scales = vector_at(tile, 0), group.quants = vector_at(tile, 1 + digit(g, 8) * 2 + digit(g, 1, 2));
  group.unit = word_at(tile, 80);
#elif defined(FORMAT_Q3K)
  group.high = vector_at(tile, digit(g, 1, 2)),
  group.quants = vector_at(tile, 2 + digit(g, 8) * 2 + digit(g, 1, 2));
  group.scales.xy = uvec2(byte_at(tile, 96 + digit(g, 1, 8)), byte_at(tile, 104 + digit(g, 1, 4)));
  group.unit = half_at(tile, 108);
#elif defined(FORMAT_IQ4XS)
  group.quants = vector_at(tile, digit(g, 2)), group.unit = half_at(tile, 128);
  group.scales.xy = uvec2(half_at(tile, 132 + digit(g, 8) * 2), half_at(tile, 130));
#elif defined(FORMAT_MXFP4)
  group.quants = vector_at(tile, digit(g, 2)), group.unit = byte_at(tile, 32 + digit(g, 2));
#elif defined(FORMAT_NVFP4)
  group.quants = vector_at(tile, digit(g, 2)), group.unit = byte_at(tile, 32 + digit(g, 1));
#elif defined(FORMAT_Q1_0) || defined(FORMAT_Q2_0)
  group.quants = vector_at(tile, 0), group.unit = half_at(tile, 16);
#elif defined(CODEBOOK)
  UNROLL
  for (uint i = 0; i < 4; i++) {
    group.quants[i] = coded_levels(tile, 16 * digit(g, 1) + 4 * i);
    group.unit |= read_field(tile, 64 * i, UNIT) << 4 * i;
  }
  group.scales.x = read_field(tile, 16 * digit(g, 1), SCALE);
#else
#error "this block type has no shader"
#endif
  return group;
}

#if IS_FLOAT || defined(FORMAT_F8E4M3) || defined(TABLE)
#define HAS_LEVELS 0

mat4 decode(Group group, GroupIndex g, float gain) {
  const uvec4 quants = group.quants, scales = group.scales;
  const vec2 units = unpackHalf2x16(group.unit) * gain;
#if IS_FLOAT
  return gain * mat4(unpack_half4(quants.xy), unpack_half4(quants.zw), unpack_half4(group.high.xy),
                     unpack_half4(group.high.zw));
#elif defined(FORMAT_F8E4M3)
  mat4 weights;
  UNROLL
  for (uint i = 0; i < 16; i++) {
    const uint code = quants[i / 4] >> i % 4 * 8 & 255u;
    weights[i / 4][i % 4] = e4m3_magnitude(code) * (code < 128 ? gain : -gain);
  }
  return weights;
#elif defined(FORMAT_IQ4NL)
  return looked_up(nibbles(quants, digit(g, 1, 2)), units.x);
#elif defined(FORMAT_IQ4XS)
  const uint scale = scales.x >> digit(g, 2, 4) * 4 & 15u | (scales.y >> digit(g, 2) * 2 & 3u) << 4;
  return looked_up(nibbles(quants, digit(g, 1, 2)), units.x * (int(scale) - 32));
#elif defined(FORMAT_MXFP4)
  return looked_up(nibbles(quants, digit(g, 1, 2)), uintBitsToFloat(max(group.unit, 1u) - 1 << 23) * gain);
#elif defined(FORMAT_NVFP4)
  const uvec2 own = digit(g, 1, 2) == 0 ? quants.xy : quants.zw;
  return looked_up(uvec4(own, own >> 4), group.unit == 127 ? 0 : e4m3_magnitude(group.unit) / 2 * gain);
#endif
}

#else
#define HAS_LEVELS 1

Levels levels_of(Group group, GroupIndex g, float gain) {
  const uvec4 quants = group.quants, scales = group.scales;
  const vec2 units = unpackHalf2x16(group.unit) * gain;
#if defined(FORMAT_Q8_0)
  return centred(quants ^ 0x80808080u, units.x, 128);
#elif defined(FORMAT_Q4_0)
  return centred(nibbles(quants, digit(g, 1, 2)), units.x, 8);
#elif defined(FORMAT_Q4_1)
  return Levels(nibbles(quants, digit(g, 1, 2)), units.x, units.y);
#elif defined(FORMAT_Q5_0)
  return centred(nibbles(quants, digit(g, 1, 2)) | spread_bits(group.high.x) << 4, units.x, 16);
#elif defined(FORMAT_Q5_1)
  return Levels(nibbles(quants, digit(g, 1, 2)) | spread_bits(group.high.x) << 4, units.x, units.y);
#elif defined(FORMAT_Q4K) || defined(FORMAT_Q5K)
  const uvec2 later = uvec2(scales.w, scales.w >> 4) & 0x0f0f0f0fu | scales.yz >> 2 & 0x30303030u;
  const uvec2 parts = mix(scales.yz & 0x3f3f3f3fu, later, bvec2(digit(g, 8))) >> digit(g, 2, 4) * 8 & 255u;
  const vec2 factors = unpackHalf2x16(scales.x) * gain * vec2(parts);
  return Levels(nibbles(quants, digit(g, 2, 2)) | bits(group.high, digit(g, 2)) << 4, factors.x, -factors.y);
#elif defined(FORMAT_Q6K)
  const float scale = units.x * (int(byte_of(scales, g) << 24) >> 24);
  return centred(nibbles(quants, digit(g, 4, 2)) | bit_pairs(group.high, digit(g, 2, 4)) << 4, scale, 32);
#elif defined(FORMAT_Q2K)
  const uint both = byte_of(scales, g);
  return Levels(bit_pairs(quants, digit(g, 2, 4)), units.x * (both & 15u), -units.y * (both >> 4));
#elif defined(FORMAT_Q3K)
  const uint scale = scales.x >> digit(g, 8) * 4 & 15u | (scales.y >> digit(g, 4) * 2 & 3u) << 4;
  return centred(bit_pairs(quants, digit(g, 2, 4)) | bits(group.high, digit(g, 2)) << 2,
                 units.x * (int(scale) - 32), 4);
#elif defined(FORMAT_Q1_0)
  return centred(spread_bits(word_of(quants, digit(g, 2)) >> digit(g, 1, 2) * 16), 2 * units.x, 0.5);
#elif defined(FORMAT_Q2_0)
  const uvec4 bytes = uvec4(word_of(quants, digit(g, 1))) >> uvec4(0, 8, 16, 24) & 255u;
  return centred((bytes | bytes << 6 | bytes << 12 | bytes << 18) & 0x03030303u, units.x, 1);
#else
  return centred(quants, FACTOR * units.x * (2 * scales.x + 1), 128);
#endif
}

// The same as signed bytes, which most types' levels are already.
Levels signed_levels(Group group, GroupIndex g) {
  const Levels levels = levels_of(group, g, 1);
#if defined(FORMAT_Q8_0) || defined(CODEBOOK)
  return Levels(levels.bytes ^ 0x80808080u, levels.scale, 0);
#else
  return levels;
#endif
}

// Without `precise`, compilers take out the common factor of a centred type, which costs an instruction.
vec4 fused(vec4 x, float scale, float offset) {
  precise const vec4 result = fma(x, vec4(scale), vec4(offset));
  return result;
}

mat4 decode(Group group, GroupIndex g, float gain) {
  const Levels levels = levels_of(group, g, gain);
  mat4 weights;
  UNROLL
  for (uint i = 0; i < 4; i++)
    weights[i] = fused(bytes_plus_1024(levels.bytes[i]), levels.scale, levels.offset - 1024 * levels.scale);
  return weights;
}
#endif
