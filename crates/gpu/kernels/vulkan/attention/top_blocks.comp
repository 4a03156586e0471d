// The indexer of sparse attention. It scores each whole block of BLOCK positions that a row sees, by the sum
// over its heads of max(query . key, 0), and lists the positions of the best CHOSEN blocks and of the tail.
//
// Grid:  (splits, slots). A slot has a row of scores, and takes rows in turn. With few rows each has a slot,
//        whose splits share the scoring; the last of them to finish chooses.
// Block: four lanes score a key. A radix select then finds the lowest score that is chosen.
// Constants: HEADS, KEY_DIM, BLOCK, CHOSEN.
#include "common/common.glsl"
#include "common/last_block.glsl"
#include "common/prefix_sum.glsl"

const uint WIDTH = CHOSEN * BLOCK + BLOCK - 1, DIGITS = THREADS;

shared float queries[HEADS][KEY_DIM];
shared uint counts[DIGITS], lowest, ties;

// Scores are not negative, so their bits have their order.
void score_blocks(int table, uint blocks, CoherentWords scores) {
  NO_UNROLL
  for (uint first = block.x * (THREADS / 4); first < blocks; first += gl_NumWorkGroups.x * (THREADS / 4)) {
    const uint index = first + thread / 4, position = min(index, blocks - 1) * BLOCK + BLOCK - 1;
    const u64 entry = page_of(args.pages, table, position) * PAGE_TOKENS + position % PAGE_TOKENS;
    float score = 0;
    NO_UNROLL
    for (uint head = 0; head < HEADS; head++) {
      float product = 0;
      for (uint at = thread % 4; at < KEY_DIM / 4; at += 4) {
        const vec4 key = unpack_half4(ConstWord2s(args.cache + entry * (2 * KEY_DIM)).at[at]);
        UNROLL
        for (uint i = 0; i < 4; i++) product += key[i] * queries[head][4 * at + i];
      }
      score += max(lanes_sum(product, 4), 0);
    }
    if (index < blocks && thread % 4 == 0) scores.at[index] = floatBitsToUint(abs(score));
  }
}

// Sets the lowest score that is chosen, and how many of the blocks that have it are.
void find_lowest(CoherentWords scores, uint blocks) {
  uint prefix = 0, wanted = CHOSEN;
  NO_UNROLL
  for (int shift = 24; shift >= 0; shift -= 8) {
    counts[thread] = 0;
    barrier();
    for (uint index = thread; index < blocks; index += THREADS) {
      const uint bits = scores.at[index] >> shift;
      if (bits / DIGITS == prefix) atomicAdd(counts[bits % DIGITS], 1);
    }
    barrier();
    const uint digit = DIGITS - 1 - thread, count = counts[digit];
    const PrefixSum higher = prefix_sum(count);
    if (reaches(higher, wanted, count)) lowest = prefix * DIGITS + digit, ties = wanted - uint(higher.before);
    barrier();
    prefix = lowest, wanted = ties;
  }
}

// Each thread takes a run of blocks, so that the list ascends.
void list_chosen(CoherentWords scores, uint blocks, Floats list) {
  const uint run = CEIL_DIV(blocks, THREADS), first = thread * run, end = min(first + run, blocks);
  uint higher = 0, equal = 0;
  for (uint index = first; index < end; index++)
    higher += uint(scores.at[index] > lowest), equal += uint(scores.at[index] == lowest);
  higher = uint(prefix_sum(higher).before), equal = uint(prefix_sum(equal).before);
  uint slot = higher + min(equal, ties);
  for (uint index = first; index < end; index++) {
    const uint score = scores.at[index];
    if (score < lowest || (score == lowest && equal++ >= ties)) continue;
    for (uint i = 0; i < BLOCK; i++) list.at[slot * BLOCK + i] = index * BLOCK + i;
    slot++;
  }
}

void main() {
  CoherentWords scores = CoherentWords(args.scores + 4 * u64(block.y) * uint(args.max_blocks));
  NO_UNROLL
  for (uint row = block.y; row < Words(args.live_rows).at[0]; row += gl_NumWorkGroups.y) {
    const RowInfo info = RowInfos(args.rows).at[row];
    const uint blocks = (info.position + 1) / BLOCK, skipped = (max(blocks, CHOSEN) - CHOSEN) * BLOCK;
    Floats list = Floats(row_of(args.out_, row));

    // The tail, or all positions while there is nothing to choose.
    if (block.x == 0)
      for (uint i = (skipped != 0 ? CHOSEN * BLOCK : 0) + thread; i < WIDTH; i += THREADS)
        list.at[i] = i + skipped <= info.position ? float(i + skipped) : -1;
    if (skipped == 0) continue;

    for (uint i = thread; i < HEADS * KEY_DIM; i += THREADS)
      queries[i / KEY_DIM][i % KEY_DIM] = Floats(row_of(args.queries, row)).at[i];
    barrier();
    score_blocks(info.table, blocks, scores);
    if (!is_last_block(block.y, gl_NumWorkGroups.x)) continue;
    find_lowest(scores, blocks);
    list_chosen(scores, blocks, list);
  }
}
