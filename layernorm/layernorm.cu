#include "common/norm/forward_kernels.cuh"
#include "layernorm/layernorm.h"
#include "layernorm/statistics.cuh"

namespace normkern {

void layernorm(const NormArgs& args, const Destination& to, const Shape& shape, Stream stream) {
  run_plain_norm<MeanAndVariance>(args, to, shape, stream);
}

}  // namespace normkern
