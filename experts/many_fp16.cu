#include "experts/kernels.h"
#include "experts/many.cuh"

namespace normkern {

void project_many_fp16(const Projection& projection, const SortedSlots& sorted, WeightLayout layout,
                       const Launcher& launcher) {
  project_many<Half>(projection, sorted, layout, launcher);
}

}  // namespace normkern
