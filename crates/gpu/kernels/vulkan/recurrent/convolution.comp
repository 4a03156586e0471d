// Depthwise causal 1D convolution over each span, continuing from its state of TAPS - 1 earlier inputs.
//
// Grid:  (blocks of channels, groups of ROWS_PER_THREAD rows).
// Block: a thread for each channel. It computes every tile of TILE_ROWS rows of a span that starts in its
//        group.
// Constants: CHANNELS, TAPS, ROWS_PER_THREAD.
//
// A slot of state is [earlier input][channel]. A span's first tile covers all rows that read the state, so
// its thread can replace the state in place.
#include "common/common.glsl"

const int HISTORY = TAPS - 1, TILE_ROWS = MAX(HISTORY, 8);

Floats state_in(int slot) { return Floats(args.state + u64(slot) * (4 * HISTORY * CHANNELS)); }

// The input at this offset into the span, which is negative for the state's.
float input_at(SpanInfo span, int offset, uint channel) {
  if (offset >= 0) return Floats(row_of(args.input_, span.first_row + offset)).at[channel];
  return span.state_from < 0 ? 0 : state_in(span.state_from).at[(HISTORY + offset) * CHANNELS + channel];
}

// Does nothing unless a tile starts at `row`.
void convolve_tile(int row, uint channel) {
  const SpanInfo span = SpanInfos(args.spans).at[RowInfos(args.rows).at[row].span];
  const int offset = row - span.first_row, count = min(TILE_ROWS, span.rows - offset);
  // A rewind leaves rows that are in no span.
  if (offset < 0 || offset % TILE_ROWS != 0 || count <= 0) return;

  float taps[TAPS], window[HISTORY + TILE_ROWS];
  UNROLL
  for (int i = 0; i < TAPS; i++) taps[i] = Floats(args.taps).at[channel * TAPS + i];
  UNROLL
  for (int i = 0; i < HISTORY + TILE_ROWS; i++)
    window[i] = i < HISTORY + count ? input_at(span, offset + i - HISTORY, channel) : 0;
  UNROLL
  for (int i = 0; i < TILE_ROWS; i++) {
    precise float total = 0;
    UNROLL
    for (int tap = 0; tap < TAPS; tap++) total = fma(window[i + tap], taps[tap], total);
    if (i < count) Floats(row_of(args.out_, row + i)).at[channel] = total;
  }

  // In rising order, no entry of the state is overwritten before it has moved.
  if (offset != 0) return;
  UNROLL
  for (int i = 0; i < HISTORY; i++)
    state_in(span.state_to).at[i * CHANNELS + channel] = input_at(span, span.rows - HISTORY + i, channel);
}

void main() {
  const uint channel = block.x * THREADS + thread,
             end = min((block.y + 1) * ROWS_PER_THREAD, Words(args.live_rows).at[0]);
  if (channel >= CHANNELS) return;
  NO_UNROLL
  for (uint row = block.y * ROWS_PER_THREAD; row < end; row++) convolve_tile(int(row), channel);
}
