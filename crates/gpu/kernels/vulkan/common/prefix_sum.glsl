// An exact prefix sum over a block's threads.
#pragma once

shared u64 subgroup_totals[SUBGROUPS];

// The sum of the earlier threads' values, and of all.
struct PrefixSum {
  u64 before, total;
};

PrefixSum prefix_sum(u64 value) {
  PrefixSum sum = PrefixSum(0, value);
  UNROLL
  for (uint bit = 1; bit < SUBGROUP; bit *= 2) {
    const u64 other = packUint2x32(subgroupShuffleXor(unpackUint2x32(sum.total), bit));
    if ((thread & bit) != 0) sum.before += other;
    sum.total += other;
  }
  if (gl_SubgroupInvocationID == 0) subgroup_totals[gl_SubgroupID] = sum.total;
  barrier();
  sum.total = 0;
  for (uint i = 0; i < SUBGROUPS; i++) {
    if (i < gl_SubgroupID) sum.before += subgroup_totals[i];
    sum.total += subgroup_totals[i];
  }
  barrier();
  return sum;
}

// Whether the running sum reaches `target` with this thread's `value`. That holds for one thread at most.
bool reaches(PrefixSum sum, u64 target, u64 value) {
  return sum.before < target && target <= sum.before + value;
}
