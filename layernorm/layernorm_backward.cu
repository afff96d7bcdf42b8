#include "common/norm/backward_kernels.cuh"
#include "layernorm/layernorm.h"
#include "layernorm/statistics.cuh"

namespace normkern {

void layernorm_backward(const NormBackwardArgs& args, const Shape& shape, Stream stream) {
  BackwardCall<MeanAndVariance, kResidual>(args, shape, stream).run();
}

}  // namespace normkern
