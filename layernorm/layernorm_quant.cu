#include "common/norm/forward_kernels.cuh"
#include "layernorm/layernorm.h"
#include "layernorm/statistics.cuh"

namespace normkern {

void layernorm_quant(const NormArgs& args, const Destination& to, const Shape& shape,
                     Stream stream) {
  run_quantizing_norm<MeanAndVariance>(args, to, shape, stream);
}

}  // namespace normkern
