#include "common/norm/backward_kernels.cuh"
#include "rmsnorm/rmsnorm.h"
#include "rmsnorm/statistics.cuh"

namespace normkern {

void rmsnorm_backward(const NormBackwardArgs& args, const Shape& shape, Stream stream) {
  BackwardCall<RootMeanSquare, kResidual>(args, shape, stream).run();
}

}  // namespace normkern
