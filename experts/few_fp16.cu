#include "experts/kernels.h"
#include "experts/multipliers.cuh"

namespace normkern {

void project_few_fp16(const Projection& projection, WeightLayout layout, const Launcher& launcher) {
  project_few<Half, Fp16Columns>(projection, layout, launcher);
}

}  // namespace normkern
