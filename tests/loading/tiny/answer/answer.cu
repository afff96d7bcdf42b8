#include "answer/answer.h"
#include "common/limit.h"

// Never launched, but it makes the library register device code as it loads.
__global__ void store_answer(int* out) { *out = kFromHeader; }

int answer() { return limited(FROM_MANIFEST + kFromHeader); }
