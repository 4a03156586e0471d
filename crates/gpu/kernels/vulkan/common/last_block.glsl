// Lets the last of a launch's blocks merge the results of all, which they must store coherently.
#pragma once

shared uint finished;

// Whether this block is the last of `blocks` to get here. The counter, one of `args.flags`, is reset to zero.
bool is_last_block(uint counter, uint blocks) {
  memoryBarrierBuffer();
  barrier();
  if (thread == 0) {
    finished = atomicAdd(CoherentWords(args.flags).at[counter], 1) + 1;
    if (finished == blocks) CoherentWords(args.flags).at[counter] = 0;
    memoryBarrierBuffer();
  }
  barrier();
  memoryBarrierBuffer();
  return finished == blocks;
}
