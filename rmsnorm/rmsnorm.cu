#include "common/norm/forward_kernels.cuh"
#include "rmsnorm/rmsnorm.h"
#include "rmsnorm/statistics.cuh"

namespace normkern {

void rmsnorm(const NormArgs& args, const Destination& to, const Shape& shape, Stream stream) {
  const bool mixed = args.weight && args.weight.dtype != args.input.dtype;
  const bool little_arithmetic = !mixed && !args.bias;
  run_plain_norm<RootMeanSquare>(args, to, shape, stream, little_arithmetic);
}

}  // namespace normkern
