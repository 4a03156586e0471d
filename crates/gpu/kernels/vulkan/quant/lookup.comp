// Embedding lookup: out[row] = table[the row's token], dequantized to f32.
//
// Grid:  (rows, parts of the embedding, heads). The threads take its groups round-robin.
// Constants: those of layout.glsl, COLUMNS, and NGRAM: the tokens that each head hashes into a row, or 0.
#include "common/common.glsl"
#include "quant/resident.glsl"

// The twin of NgramHash::row.
uint table_row(uint own_token) {
#if NGRAM > 0
  u64 mixed = 0;
  bool is_cut = false;
  UNROLL
  for (uint lag = 0; lag < NGRAM; lag++) {
    const uint stored = uint(Floats(row_of(args.latest, block.x)).at[lag]);
    const uint token = stored != 0 && !is_cut ? stored - 1 : args.boundary;
    is_cut = lag != 0 && token == args.boundary;
    if (lag < args.orders[block.z]) mixed ^= args.multipliers[lag] * token;
  }
  return uint(args.first_rows[block.z] + mixed % args.row_counts[block.z]);
#else
  return own_token;
#endif
}

void main() {
  const RowInfo info = RowInfos(args.rows).at[block.x];
  if (info.position < 0) return;
  prepare_format();
  const uint row = table_row(info.token);
  const Tile first = first_tile(args.tiles, row, CEIL_DIV(COLUMNS, TILE_LEN));
  const float factor = row_factor(Words(args.inverse_scales).at[row]);
  Floats result = Floats(row_of(args.out_, block.x) + 4 * block.z * COLUMNS);
  for (uint group = block.y * THREADS + thread; 16 * group < COLUMNS; group += gl_NumWorkGroups.y * THREADS) {
    const GroupIndex g = GroupIndex(group % TILE_GROUPS, 0, 1);
    const mat4 weights = decode(fetch(later_tile(first, group / TILE_GROUPS), g), g, 1);
    UNROLL
    for (uint i = 0; i < 16; i++)
      if (16 * group + i < COLUMNS) result.at[16 * group + i] = factor * weights[i / 4][i % 4];
  }
}
