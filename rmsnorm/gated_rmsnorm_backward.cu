#include "common/norm/backward_kernels.cuh"
#include "rmsnorm/rmsnorm.h"
#include "rmsnorm/statistics.cuh"

namespace normkern {

void gated_rmsnorm_backward(const NormBackwardArgs& args, const Shape& shape,
                            const Workspace& workspace, Stream stream) {
  run_norm_backward<RootMeanSquare, kGate>(args, shape, workspace, stream);
}

}  // namespace normkern
