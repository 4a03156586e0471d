// Runs one kernel on several sets of arguments at once, none of which needs another's result.
//
// Grid:  that of the kernel, whose third axis must be unused, for each set.
// Generated: phases.h, as for persistent.cu.
#include "common/common.cuh"

#undef KERNEL
#define KERNEL(name, blocks_per_sm) DEV void run(const Args& args)
#include "phases.h"
#include "launch.h"

ENTRY_POINT(batch, 2) { run(args.phases[blockIdx.z].args0); }
