// Ranks the likeliest tokens of each job. With a top-k of up to MAX_RANKED it goes on to sample.
//
// Grid:  (SLICES, jobs). Each block ranks its slice, and the last one to finish merges those lists.
// Constants: see job.glsl.
//
// A candidate has a logit's key in its high half and the inverted token id in its low half. Candidates are
// therefore distinct, and ties go to the lower id. 0 means no candidate.
#include "sampling/job.glsl"

const uint MERGED_PER_THREAD = CEIL_DIV(SLICES * MAX_RANKED, THREADS);

u64 candidates[MAX(PER_THREAD, MERGED_PER_THREAD)];
shared u64 pool[MAX_RANKED], best[MAX_RANKED];
shared uint counts[2][SUBGROUPS], pooled;

// The block's candidates that reach `trial`, among each thread's first `own`. Two rounds use different
// buffers.
uint reaching(u64 trial, const uint own, uint round) {
  uint count = 0;
  UNROLL
  for (uint i = 0; i < own; i++) count += uint(candidates[i] >= trial);
  count = subgroupAdd(count);
  if (gl_SubgroupInvocationID == 0) counts[round % 2][gl_SubgroupID] = count;
  barrier();
  count = 0;
  for (uint i = 0; i < SUBGROUPS; i++) count += counts[round % 2][i];
  return count;
}

// Leaves the block's `job.ranked` largest candidates in `best`, in descending order. It finds the smallest of
// them bit by bit.
void rank_candidates(const uint own) {
  if (thread == 0) pooled = 0;
  if (thread < MAX_RANKED) best[thread] = 0;
  u64 threshold = 0;
  uint found = reaching(1, own, 0);
  NO_UNROLL
  for (uint round = 1; round <= 64 && found > job.ranked; round++) {
    const u64 trial = threshold | 1ul << 64 - round;
    const uint count = reaching(trial, own, round);
    if (count >= job.ranked) threshold = trial, found = count;
  }
  UNROLL
  for (uint i = 0; i < own; i++)
    if (candidates[i] >= max(threshold, 1)) pool[atomicAdd(pooled, 1)] = candidates[i];
  barrier();
  if (thread < found) {
    uint rank = 0;
    for (uint other = 0; other < found; other++) rank += uint(pool[other] > pool[thread]);
    best[rank] = pool[thread];
  }
  barrier();
}

// Each thread has the candidate of its rank, or none.
void sample_ranked(u64 candidate, uint peak) {
  const uint key = uint(candidate >> 32);
  u64 weight = final_weight(key, peak);
  if (job.top_p != ~0u) {
    const PrefixSum untempered = prefix_sum(weight_of(shifted(key, peak)));
    if (untempered.before >= top_p_mass(untempered.total)) weight = 0;
  }
  const PrefixSum sum = prefix_sum(weight);
  if (reaches(sum, share_of(sum.total, job.random) + 1, weight))
    Words(args.results).at[job.row] = ~uint(candidate);
}

void main() {
  load_job();
  load_keys(block.x);
  UNROLL
  for (uint i = 0; i < PER_THREAD; i++)
    candidates[i] = keys[i] == 0 ? 0 : u64(keys[i]) << 32 | ~(block.x * SLICE + thread * PER_THREAD + i);
  rank_candidates(PER_THREAD);
  if (thread < job.ranked) longs_of(CANDIDATES)[thread * SLICES + block.x] = best[thread];
  if (!is_last_block(block.y, SLICES)) return;

  UNROLL
  for (uint i = 0, at = thread; i < MERGED_PER_THREAD; i++, at += THREADS)
    candidates[i] = at < job.ranked * SLICES ? longs_of(CANDIDATES)[at] : 0;
  rank_candidates(MERGED_PER_THREAD);
  const u64 candidate = thread < job.ranked ? best[thread] : 0;
  const uint peak = uint(best[0] >> 32);
  if (thread == 0) words_of(STATE)[PEAK] = peak, words_of(STATE)[CUT_KEY] = 0, words_of(STATE)[CUT_TIES] = 0;

  if (job.scores != NONE) {
    if (thread < job.ranked) job_scores[2 + thread] = candidate;
  } else if (!is_finite(peak)) {
    if (thread == 0) Words(args.results).at[job.row] = peak == INFINITE ? NOT_A_NUMBER : NOTHING;
  } else if (job.top_k == job.ranked) {
    sample_ranked(candidate, peak);
  } else {
    for (uint i = thread; i < 2 * BINS; i += THREADS) words_of(HISTOGRAM)[i] = 0;
  }
}
