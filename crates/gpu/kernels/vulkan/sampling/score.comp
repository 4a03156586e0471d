// Sums the weights of a row of logits, and fetches one token's logit. With the likeliest tokens, which
// `sample` has listed, that is all the host needs for log-probabilities.
//
// Grid:  (SLICES, jobs). Each block sums its slice, and the last one to finish adds the sums.
// Constants: see job.glsl.
#include "sampling/job.glsl"

void main() {
  load_job();
  Floats row = Floats(row_of(args.logits, job.row));
  const uint peak = words_of(STATE)[PEAK];
  u64 mass = 0;
  for (uint token = block.x * SLICE + thread; token < min((block.x + 1) * SLICE, job.columns);
       token += THREADS)
    if (is_finite(peak)) mass += weight_of(shifted(key_of(row.at[token]), peak));
  mass = prefix_sum(mass).total;
  if (thread == 0) longs_of(MASSES)[block.x] = mass;
  if (!is_last_block(block.y, SLICES)) return;

  mass = prefix_sum(thread < SLICES ? longs_of(MASSES)[thread] : 0).total;
  if (thread != 0) return;
  const uint token = job.token == NONE ? Words(args.results).at[job.row] : job.token;
  const bool has_token = token < job.columns;
  job_scores[0] = mass;
  job_scores[1] = has_token ? packUint2x32(uvec2(floatBitsToUint(row.at[token]), 1)) : 0;
}
