// One pass of a radix select, which finds where top-k or top-p cuts: the fewest of the largest logits whose
// weights reach a target. For top-k every weight is 1. Three passes each find a digit of the key.
//
// Grid:  (SLICES, jobs). Each block adds its slice to a histogram of weights by digit. The last one to finish
//        finds the bin in which the running sum reaches the target, and clears the histogram.
// Constants: see job.glsl.
#include "sampling/job.glsl"

const uint BINS_PER_THREAD = BINS / THREADS;

shared uint histogram[2 * BINS];

// Adds a u64 to the two halves of a bin.
#define ADD(halves, bin, weight)                                  \
  {                                                               \
    const uvec2 added = unpackUint2x32(weight);                   \
    const uint before = atomicAdd(halves[2 * (bin)], added.x);    \
    const uint upper = added.y + uint(before + added.x < before); \
    if (upper != 0) atomicAdd(halves[2 * (bin) + 1], upper);      \
  }

uint peak, digits, shift, known;

u64 weight(uint key) { return args.is_top_p != 0 ? weight_of(shifted(key, peak)) : 1; }
void add(uint key, uint count) {
  const u64 sum = (key & known) == digits ? weight(key) * count : 0;
  if (sum != 0) ADD(histogram, (key & ~known) >> shift, sum)
}

void main() {
  load_job();
  peak = words_of(STATE)[PEAK];
  if (!is_finite(peak)) return;
  const uint cut_key = words_of(STATE)[CUT_KEY], cut_ties = words_of(STATE)[CUT_TIES];
  const u64 missing = longs_of(MISSING)[0];

  // ---- This block's slice. The digits have 11, 11 and 10 bits. ----
  shift = args.pass == 0 ? 21 : args.pass == 1 ? 10 : 0;
  known = args.pass == 0 ? 0 : args.pass == 1 ? ~0u << 21 : ~0u << 10;
  digits = args.pass != 0 ? words_of(STATE)[DIGITS] : 0;
  for (uint i = thread; i < 2 * BINS; i += THREADS) histogram[i] = 0;
  load_keys(block.x);
  barrier();
  UNROLL
  for (uint i = 0; i < PER_THREAD; i++)
    if (keys[i] > cut_key) add(keys[i], 1);
  if (cut_ties != 0 && block.x == 0 && thread == 0) add(cut_key, cut_ties);
  barrier();
  for (uint bin = thread; bin < BINS; bin += THREADS) {
    const u64 sum = packUint2x32(uvec2(histogram[2 * bin], histogram[2 * bin + 1]));
    if (sum != 0) ADD(words_of(HISTOGRAM), bin, sum)
  }
  if (!is_last_block(block.y, SLICES)) return;

  // ---- All slices, from the highest bin down ----
  const uint top_bin = BINS - 1 - thread * BINS_PER_THREAD;
  u64 bins[BINS_PER_THREAD], own = 0;
  UNROLL
  for (uint i = 0, at = 2 * top_bin; i < BINS_PER_THREAD; i++, at -= 2) {
    own += bins[i] = packUint2x32(uvec2(words_of(HISTOGRAM)[at], words_of(HISTOGRAM)[at + 1]));
    words_of(HISTOGRAM)[at] = 0, words_of(HISTOGRAM)[at + 1] = 0;
  }
  PrefixSum sum = prefix_sum(own);
  const u64 target = args.pass != 0       ? missing
                     : args.is_top_p != 0 ? top_p_mass(sum.total)
                                          : min(sum.total, job.top_k);
  if (!reaches(sum, target, own)) return;
  uint key = 0;
  u64 rest = 0;
  UNROLL
  for (uint i = 0; i < BINS_PER_THREAD; i++) {
    if (reaches(sum, target, bins[i])) key = digits | top_bin - i << shift, rest = target - sum.before;
    sum.before += bins[i];
  }
  words_of(STATE)[DIGITS] = key, longs_of(MISSING)[0] = rest;
  if (args.pass == 2)
    words_of(STATE)[CUT_KEY] = key, words_of(STATE)[CUT_TIES] = uint(CEIL_DIV(rest, weight(key)));
}
