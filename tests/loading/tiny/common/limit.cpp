#include "common/limit.h"

// Inline, which makes it the kind of variable that two versions in a process could come to share.
inline int limit = 1000;

void impose_limit(int value) { limit = value; }

int limited(int value) { return value < limit ? value : limit; }
