// Samples among the tokens that a job's cut leaves, with min-p and temperature. The random number runs over
// them by id.
//
// Grid:  (SLICES, jobs). Each block sums its slice's weights. The last one to finish finds the slice in which
//        the running sum reaches the target, reads it again, and finds the token.
// Constants: see job.glsl.
#include "sampling/job.glsl"

shared u64 slice_target, slice_ties_before;
shared uint chosen_slice;

uint peak, cut_key, cut_ties;

// Of some consecutive tokens: the weight of those above the cut, and the number of those on it.
struct Part {
  u64 above, ties;
};
Part part_of(uint key) { return Part(key > cut_key ? final_weight(key, peak) : 0, uint(key == cut_key)); }
Part own_part() {
  Part sum = Part(0, 0);
  UNROLL
  for (uint i = 0; i < PER_THREAD; i++) {
    const Part part = part_of(keys[i]);
    sum.above += part.above, sum.ties += part.ties;
  }
  return sum;
}
// The whole weight of a part that follows `ties_before` tokens on the cut.
u64 mass_of(Part part, u64 ties_before) {
  if (part.ties == 0 || ties_before >= cut_ties) return part.above;
  return part.above + final_weight(cut_key, peak) * min(part.ties, cut_ties - ties_before);
}

void main() {
  load_job();
  peak = words_of(STATE)[PEAK], cut_key = words_of(STATE)[CUT_KEY], cut_ties = words_of(STATE)[CUT_TIES];
  if (!is_finite(peak)) return;

  // ---- This block's slice ----
  load_keys(block.x);
  Part part = own_part();
  part = Part(prefix_sum(part.above).total, prefix_sum(part.ties).total);
  if (thread == 0) longs_of(MASSES)[block.x] = part.above, longs_of(TIES)[block.x] = part.ties;
  if (!is_last_block(block.y, SLICES)) return;

  // ---- Which slice: a thread for each ----
  part = thread < SLICES ? Part(longs_of(MASSES)[thread], longs_of(TIES)[thread]) : Part(0, 0);
  u64 ties_before = prefix_sum(part.ties).before, mass = mass_of(part, ties_before);
  PrefixSum sum = prefix_sum(mass);
  const u64 target = share_of(sum.total, job.random) + 1;
  if (reaches(sum, target, mass))
    chosen_slice = thread, slice_target = target - sum.before, slice_ties_before = ties_before;
  barrier();

  // ---- Which thread's tokens, and which of them ----
  load_keys(chosen_slice);
  part = own_part();
  ties_before = slice_ties_before + prefix_sum(part.ties).before;
  mass = mass_of(part, ties_before), sum = prefix_sum(mass);
  if (!reaches(sum, slice_target, mass)) return;
  UNROLL
  for (uint i = 0; i < PER_THREAD; i++) {
    part = part_of(keys[i]), mass = mass_of(part, ties_before);
    if (reaches(sum, slice_target, mass))
      Words(args.results).at[job.row] = chosen_slice * SLICE + thread * PER_THREAD + i;
    sum.before += mass, ties_before += part.ties;
  }
}
