// Ends a timed plan, so that its last kernel has a successor to note the time.
#include "common/common.cuh"
#include "launch.h"

KERNEL(timestamp, 1) { pdl_wait(args.timestamp); }
