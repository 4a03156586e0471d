// Causal convolution, a thread for each channel and run of RUN rows. A slot of state is [earlier input][channel].
// The run that starts a span also does all other rows that see the state, so the state can be replaced in place.
#include "common/common.cuh"
#include "launch.h"

constexpr int KEPT = TAPS - 1, RUN = KEPT < 8 ? 8 : KEPT;

DEV void convolve_run(const Args& args, int row, int channel) {
  const SpanInfo span = args.spans[args.rows[row].span];
  const int offset = row - span.first_row, count = min(RUN, span.rows - offset);
  if (offset % RUN) return;

  auto state = [&](int slot, int i) -> float& { return args.state[(u64(slot) * KEPT + i) * CHANNELS + channel]; };
  auto input = [&](int at) { return args.input.row(span.first_row + at)[channel]; };
  float taps[TAPS], window[KEPT + RUN];
  UNROLL for (int i = 0; i < TAPS; i++) taps[i] = args.taps[channel * TAPS + i];
  UNROLL for (int i = 0; i < KEPT; i++) window[i] = !offset && span.state_from >= 0 ? state(span.state_from, i) : 0;
  pdl_wait(row ? nullptr : args.timestamp);
  UNROLL for (int i = 0; i < KEPT + RUN; i++)
    if (offset + i >= KEPT) window[i] = i < KEPT + count ? input(offset + i - KEPT) : 0;

  UNROLL for (int i = 0; i < RUN; i++) {
    float total = 0;
    UNROLL for (int tap = 0; tap < TAPS; tap++) total += window[i + tap] * taps[tap];
    if (i < count) args.out.row(row + i)[channel] = total;
  }
  if (offset) return;
  UNROLL for (int i = 0; i < KEPT; i++) {
    float kept = span.rows > RUN ? input(span.rows - KEPT + i) : 0;
    UNROLL for (int rows = 1; rows <= RUN; rows++)
      if (rows == span.rows) kept = window[rows + i];
    state(span.state_to, i) = kept;
  }
}

// The grid is (channels, ROWS_EACH rows). In a long span, one run starts among those.
KERNEL(convolution, 1) {
  launch_next();
  const int channel = blockIdx.x * THREADS + threadIdx.x, end = min((blockIdx.y + 1) * ROWS_PER_THREAD, *args.live_rows);
  if (channel < CHANNELS) ROLLED for (int row = blockIdx.y * ROWS_PER_THREAD; row < end; row++) convolve_run(args, row, channel);
}
