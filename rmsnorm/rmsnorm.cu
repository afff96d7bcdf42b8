#include "common/norm/forward_kernels.cuh"
#include "rmsnorm/rmsnorm.h"
#include "rmsnorm/statistics.cuh"

namespace normkern {

void rmsnorm(const NormArgs& args, const Destination& to, const Shape& shape, Stream stream) {
  NormCall call{args, to, shape, stream};
  call.launch.work.light =
      call.launch.aligned && !args.bias && (!args.weight || args.weight.dtype == args.input.dtype);
  run_plain_norm<RootMeanSquare>(call);
}

}  // namespace normkern
