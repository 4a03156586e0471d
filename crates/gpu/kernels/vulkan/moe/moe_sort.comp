// A counting sort of the (row, chosen expert) pairs by expert. Each expert's slots are padded to whole tiles.
// The order within an expert varies from run to run, but no result depends on it.
//
// Grid:  one block.
// Constants: EXPERTS, TOP_K.
#include "common/common.glsl"

shared uint counts[EXPERTS], starts[EXPERTS];

uint expert_of(uint pair) { return uint(Floats(row_of(args.experts, pair / TOP_K)).at[pair % TOP_K]); }
uint padded(uint count) { return count + args.tile - 1 & uint(-args.tile); }

void main() {
  const uint pairs = Words(args.live_rows).at[0] * TOP_K;
  for (uint expert = thread; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
  barrier();
  for (uint pair = thread; pair < pairs; pair += THREADS) atomicAdd(counts[expert_of(pair)], 1);
  barrier();

  for (uint expert = thread; expert < EXPERTS; expert += THREADS) {
    uint start = 0;
    for (uint earlier = 0; earlier < expert; earlier++) start += padded(counts[earlier]);
    const uint end = start + padded(counts[expert]);
    for (uint slot = start; slot < end; slot += args.tile)
      Words(args.tile_experts).at[slot / args.tile] = expert;
    for (uint slot = start + counts[expert]; slot < end; slot++) Ints(args.slot_pairs).at[slot] = -1;
    starts[expert] = start;
    if (expert == EXPERTS - 1) Words(args.live_slots).at[0] = end;
  }
  barrier();

  for (uint pair = thread; pair < pairs; pair += THREADS)
    Words(args.slot_pairs).at[atomicAdd(starts[expert_of(pair)], 1)] = pair;
}
