// The products on tensor cores. Each is in a file of its own, so that they compile side by side.
#pragma once

#include "experts/layouts.h"

namespace normkern {

struct Launcher;

void project_few_bf16(const Projection&, WeightLayout, const Launcher&);
void project_few_fp16(const Projection&, WeightLayout, const Launcher&);
void project_many_bf16(const Projection&, const SortedSlots&, WeightLayout, const Launcher&);
void project_many_fp16(const Projection&, const SortedSlots&, WeightLayout, const Launcher&);

}  // namespace normkern
