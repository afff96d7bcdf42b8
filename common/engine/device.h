// What the plan needs to know about a GPU.
#pragma once

#include "common/engine/plan.h"

namespace normkern {

// Of the current device, whose index is `device`. Throws if this build has no code for it.
DeviceLimits device_limits(int device);

// Lets tests plan as another GPU would. Zero or false restores the device's own value.
void impose_limits(int multiprocessors, int cluster_blocks, bool sm_12x);

// Throws unless `status`, a cudaError_t, is success.
void check_cuda(int status);

}  // namespace normkern
