// Prints the GB/s at which THREADS threads read memory, with the best of several numbers of streams each.
//
//     cc -O3 -march=native -fopenmp read_bandwidth.c -o read_bandwidth && ./read_bandwidth THREADS

#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef uint64_t Line __attribute__((vector_size(64)));

enum { BYTES = 1 << 30, HUGE_PAGE = 2 << 20, PASSES = 5, AHEAD = 16 };

static volatile uint64_t sink;

static inline __attribute__((always_inline)) void read_streams(const Line* lines, size_t count,
                                                               size_t streams) {
  // An odd length keeps the streams out of each other's cache sets.
  const size_t length = (count / streams - 67) | 1;
  Line sum = {0};
  for (size_t i = 0; i < length; i++) {
    for (size_t stream = 0; stream < streams; stream++) {
      __builtin_prefetch(&lines[stream * length + i + AHEAD]);
      sum ^= lines[stream * length + i];
    }
  }
  sink = sum[0] ^ sum[1] ^ sum[2] ^ sum[3] ^ sum[4] ^ sum[5] ^ sum[6] ^ sum[7];
}

static int ascending(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

int main(int count, char** arguments) {
  const int threads = count == 2 ? atoi(arguments[1]) : 0;
  Line* lines = aligned_alloc(HUGE_PAGE, BYTES);
  if (threads < 1 || !lines) {
    fputs("give a number of threads, and have 1 GiB free\n", stderr);
    return 1;
  }
  madvise(lines, BYTES, MADV_HUGEPAGE);
  memset(lines, 1, BYTES);
  const size_t share = BYTES / sizeof(Line) / threads;
  double best = 0;
  for (int streams = 1; streams <= 8; streams *= 2) {
    double rates[PASSES];
    for (int pass = 0; pass < PASSES; pass++) {
      const double start = omp_get_wtime();
#pragma omp parallel for num_threads(threads)
      for (int thread = 0; thread < threads; thread++) {
        const Line* own = lines + thread * share;
        // Constant counts let the compiler unroll.
        if (streams == 1) read_streams(own, share, 1);
        if (streams == 2) read_streams(own, share, 2);
        if (streams == 4) read_streams(own, share, 4);
        if (streams == 8) read_streams(own, share, 8);
      }
      rates[pass] = BYTES / (omp_get_wtime() - start) / 1e9;
    }
    qsort(rates, PASSES, sizeof(double), ascending);
    if (rates[PASSES / 2] > best) best = rates[PASSES / 2];
  }
  printf("%.1f\n", best);
}
