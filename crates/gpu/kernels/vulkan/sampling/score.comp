// Sums the weights of a row of logits, and fetches one token's logit. With the likeliest tokens, which
// `sample` has listed, that is all the host needs for log-probabilities.
//
// Grid:  (SLICES, jobs). Each block sums its slice, and the last one to finish adds the sums.
// Constants: see job.glsl.
#include "sampling/job.glsl"

void main() {
  load_job();
  Floats row = Floats(row_of(args.logits, job.row));
  const uint peak = workspace.peak;
  u64 mass = 0;
  for (uint token = block.x * SLICE + thread; token < min((block.x + 1) * SLICE, job.columns);
       token += THREADS)
    if (is_finite(peak)) mass += weight_of(shifted(key_of(row.at[token]), peak));
  mass = prefix_sum(mass).total;
  if (thread == 0) workspace.masses[block.x] = mass;
  if (!is_last_block(block.y, SLICES)) return;

  mass = prefix_sum(thread < SLICES ? workspace.masses[thread] : 0).total;
  if (thread != 0) return;
  const uint token = job.token == NONE ? Words(args.results).at[job.row] : job.token;
  Scores scores = Scores(args.results + 4 * job.scores);
  scores.mass = mass, scores.has_token = uint(token < job.columns);
  scores.chosen = token < job.columns ? row.at[token] : 0;
}
