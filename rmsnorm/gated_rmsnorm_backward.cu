#include "common/norm/backward_kernels.cuh"
#include "rmsnorm/rmsnorm.h"
#include "rmsnorm/statistics.cuh"

namespace normkern {

void gated_rmsnorm_backward(const NormBackwardArgs& args, const Shape& shape, Stream stream) {
  BackwardCall<RootMeanSquare, kGate>(args, shape, stream).run();
}

}  // namespace normkern
