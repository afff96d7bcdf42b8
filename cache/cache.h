#pragma once

#include "common/operand.h"

namespace normkern {

// Keys or values, as [batch, heads, tokens, width]. Strides are in bytes.
struct HeadStates {
  char* data;
  int64_t batch_stride, head_stride, token_stride, column_stride;
};

// One token's keys or values, and the cache that receives them.
struct CacheWrite {
  HeadStates cache, token;
  int64_t batch, heads, capacity, width;
  int element_bytes;
};

// Writes both to the slot `(*position - first) mod capacity`.
void write_cache(const CacheWrite& keys, const CacheWrite& values, const int64_t* position,
                 int64_t first, Stream);

}  // namespace normkern
