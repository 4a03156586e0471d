// Does nothing. In a profiled step, the driver records when each launch starts.
#include "common/common.glsl"

void main() {}
