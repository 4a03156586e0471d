// Records the time and computes nothing. Each kernel of a profiled plan records when its predecessor
// finished, so this one is appended to time the last.
//
// Grid:  one block of one warp.
// Constants: none.
#include "common/common.cuh"
#include "launch.h"

KERNEL(timestamp, 1) { pdl_wait(args.timestamp); }
