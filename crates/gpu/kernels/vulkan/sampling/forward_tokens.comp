// Writes sampled tokens into the next step, so that it can start before the host has read them.
//
// Grid:  one block.
#include "common/common.glsl"

void main() {
  for (uint i = thread; i < args.count; i += THREADS) {
    // The row of logits that a token was sampled from, and its rows among the tokens and the outputs.
    Ints route = Ints(args.routes + 12 * i);
    // A row that gave no token has a negative result.
    const int token = Ints(args.results).at[route.at[0]];
    if (token < 0) continue;
    RowInfos(args.tokens).at[route.at[1]].token = token;
    if (route.at[2] >= 0) RowInfos(args.outputs).at[route.at[2]].token = token;
  }
}
