#include "common/norm/backward_kernels.cuh"
#include "layernorm/layernorm.h"
#include "layernorm/statistics.cuh"

namespace normkern {

void layernorm_backward(const NormBackwardArgs& args, const Shape& shape,
                        const Workspace& workspace, Stream stream) {
  run_norm_backward<MeanAndVariance, kResidual>(args, shape, workspace, stream);
}

}  // namespace normkern
