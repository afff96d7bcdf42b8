#include "common/norm/forward_kernels.cuh"
#include "rmsnorm/rmsnorm.h"
#include "rmsnorm/statistics.cuh"

namespace normkern {

void rmsnorm_quant(const NormArgs& args, const Destination& to, const Shape& shape, Stream stream) {
  run_quantizing_norm<RootMeanSquare>(args, to, shape, stream);
}

}  // namespace normkern
