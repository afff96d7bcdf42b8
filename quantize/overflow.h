#pragma once

#include "common/operand.h"

namespace normkern {

// Copies FP8 scales. One that stands for an infinity becomes infinite, and the rest do not change.
void show_overflow(const float* scales, float* shown, int64_t count, Stream);

}  // namespace normkern
