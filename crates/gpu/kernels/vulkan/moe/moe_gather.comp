// Copies each input row, and its scale, into the slots that moe_sort.comp assigned to it.
//
// Grid:  one-dimensional, with 32 threads for each slot.
// Constants: COLUMNS (of one head, padded), TOP_K, INPUT_HEADS (1, or TOP_K if each chosen expert has its own
//   input).
#include "common/common.glsl"

void main() {
  const uint slot = (block.x * THREADS + thread) / 32;
  const int pair = slot < Words(args.live_slots).at[0] ? Ints(args.slot_pairs).at[slot] : -1;
  if (pair < 0) return;
  const uint row = pair / TOP_K;
  ConstWord4s from = ConstWord4s(row_of(args.input_, INPUT_HEADS == 1 ? row : pair, COLUMNS));
  for (uint i = thread % 32; i < COLUMNS / 8; i += 32)
    Word4s(row_of(args.sorted, slot, COLUMNS)).at[i] = from.at[i];
  if (args.sorted.scales != 0 && thread % 32 == 0)
    Floats(args.sorted.scales).at[slot] = scale_of(args.input_, row);
}
