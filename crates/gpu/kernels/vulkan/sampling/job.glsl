// Shared by the sampling shaders. Their jobs, weights and grids are those of cuda/sampling/job.cuh, which
// describes them. A thread has PER_THREAD consecutive tokens of its block's slice.
//
// Constants: COLUMNS (of the logits), SLICES, MAX_RANKED.
#pragma once
#include "common/common.glsl"
#include "common/last_block.glsl"
#include "common/prefix_sum.glsl"

const uint PER_THREAD = CEIL_DIV(COLUMNS, SLICES* THREADS), SLICE = PER_THREAD * THREADS, BINS = 2048;
const uint NOT_A_NUMBER = ~0u, NOTHING = ~1u, NONE = ~0u;

struct Job {
  uint row, columns, workspace, ranked, top_k, top_p, random;
  float min_p, inverse_temperature;
  uint mask, adjustments, scores, token;
};
struct Adjustment {
  uint token;
  float bias, penalty, deduction;
};
ARRAY(Jobs, Job, 4, readonly);
ARRAY(Adjustments, Adjustment, 4, readonly);

ARRAY(Longs, u64, 8, );
ARRAY(CoherentLongs, u64, 8, coherent);

// The offsets of a workspace's members, in units of eight bytes. Each bin of the histogram is a low and a
// high word, since not every device has atomics of 64 bits.
const uint CANDIDATES = 0, HISTOGRAM = MAX_RANKED * SLICES, MASSES = HISTOGRAM + BINS, TIES = MASSES + SLICES;
const uint MISSING = TIES + SLICES, STATE = MISSING + 1, WORKSPACE_BYTES = 8 * (STATE + 2);
// The words of STATE. The peak is the key of the largest logit.
const uint CUT_KEY = 0, CUT_TIES = 1, DIGITS = 2, PEAK = 3;
#define longs_of(member) CoherentLongs(workspace + 8 * member).at
#define words_of(member) CoherentWords(workspace + 8 * member).at

// A job's scores are the mass, the chosen token's logit and whether there is one, and then the top
// candidates.
#define job_scores Longs(args.results + 4 * job.scores).at

Job job;
u64 workspace;

void load_job() {
  job = Jobs(args.params + 4 * Words(args.jobs).at[block.y]).at[0];
  workspace = args.workspaces + job.workspace * WORKSPACE_BYTES;
}

// ---- Keys and weights. Infinities are told by their bits, as drivers may assume that there are none. ----

// Larger logits have larger keys. NaN counts as infinity, and -infinity gives 0.
const uint INFINITE = 0xff800000u;
uint key_of(float logit) {
  const uint bits = floatBitsToUint(logit);
  if (bits << 1 >= 0xff000000u) return bits == 0xff800000u ? 0 : INFINITE;
  return bits > 1u << 31 ? ~bits : bits | 1u << 31;
}
bool is_finite(uint key) { return key != 0 && key != INFINITE; }
float logit_of(uint key) { return uintBitsToFloat(key >> 31 != 0 ? key & 0x7fffffffu : ~key); }
// A logit less the largest one.
float shifted(uint key, uint peak) { return key == 0 ? -3e38 : logit_of(key) - logit_of(peak); }

// `precise` stays within functions of plain floats, as glslang never ends tracing it through a structure.
float exact_product(float a, float b) {
  precise const float product = a * b;
  return product;
}

// e^x for x <= 0. No product may be fused with a sum, since the host does not do that.
float exact_exp(float x) {
  if (!(x > -87)) return 0;
  precise const float power = roundEven(x * LOG2_E), rest = x - power * 0.693147181;
  precise float sum = 1. / 720 * rest + 1. / 120;
  sum = sum * rest + 1. / 24;
  sum = sum * rest + 1. / 6;
  sum = sum * rest + 0.5;
  sum = sum * rest + 1;
  sum = sum * rest + 1;
  sum *= intBitsToFloat(int(power) + 127 << 23);
  return sum;
}
u64 weight_of(float shifted) { return u64(exact_exp(shifted) * 1099511627776.); }
// The weight that a token is drawn with, after min-p and the temperature.
u64 final_weight(uint key, uint peak) {
  if (key == 0 || (job.min_p > 0 && exact_exp(shifted(key, peak)) < job.min_p)) return 0;
  return weight_of(exact_product(shifted(key, peak), job.inverse_temperature));
}
u64 share_of(u64 mass, uint fraction) { return (mass >> 32) * fraction + (u64(uint(mass)) * fraction >> 32); }
u64 top_p_mass(u64 mass) { return max(share_of(mass, job.top_p), 1); }

// ---- A slice's keys, after adjustments and mask ----

uint keys[PER_THREAD];

float penalized(float logit, float bias, float penalty, float deduction) {
  precise const float biased = logit + bias, first = biased / penalty;
  // Vulkan's division may be two bits off.
  precise const float quotient = first + fma(-first, penalty, biased) / penalty;
  precise const float result = (biased > 0 ? quotient : biased * penalty) - deduction;
  return result;
}
uint adjusted(uint key, Adjustment by) {
  if (!is_finite(key)) return key;
  if (!is_finite(key_of(by.bias))) return key_of(by.bias);
  return key_of(penalized(logit_of(key), by.bias, by.penalty, by.deduction));
}

void load_keys(uint slice) {
  const uint first = slice * SLICE + thread * PER_THREAD;
  Floats row = Floats(row_of(args.logits, job.row));
  Words params = Words(args.params);
  UNROLL
  for (uint i = 0; i < PER_THREAD; i++) keys[i] = first + i < job.columns ? key_of(row.at[first + i]) : 0;
  if (job.adjustments != NONE) {
    const uint begin = params.at[job.adjustments + slice],
               count = (params.at[job.adjustments + slice + 1] - begin) / 4;
    Adjustments list = Adjustments(args.params + 4 * begin);
    uint next = 0;
    for (uint end = count; next < end;) {
      const uint middle = (next + end) / 2;
      if (list.at[middle].token < first) next = middle + 1;
      else end = middle;
    }
    UNROLL
    for (uint i = 0; i < PER_THREAD; i++)
      if (next < count && list.at[next].token == first + i) keys[i] = adjusted(keys[i], list.at[next++]);
  }
  if (job.mask != NONE) {
    // A NaN stays in sight.
    UNROLL
    for (uint i = 0, token = first; i < PER_THREAD; i++, token++)
      if (is_finite(keys[i]) && (params.at[job.mask + token / 32] >> token % 32 & 1u) == 0) keys[i] = 0;
  }
}
