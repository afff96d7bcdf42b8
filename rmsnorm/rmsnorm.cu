#include "common/norm/forward_kernels.cuh"
#include "rmsnorm/rmsnorm.h"
#include "rmsnorm/statistics.cuh"

namespace normkern {

void rmsnorm(const NormArgs& args, const Destination& to, const Shape& shape, Stream stream) {
  NormCall call{RootMeanSquare::kReductions, args, to, shape, stream};
  const bool mixed = args.weight && args.weight.dtype != args.input.dtype;
  call.launch.work.little_arithmetic = call.launch.is_aligned() && !mixed && !args.bias;
  run_plain_norm<RootMeanSquare>(call);
}

}  // namespace normkern
