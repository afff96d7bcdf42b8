#include "answer/answer.h"  // One family may include another's headers.
#include "common/limit.h"

int question() { return limited(52 + kFromHeader); }
