#include "activation/forward.cuh"
#include "common/stores.cuh"

namespace normkern {

void act_and_mul_quant(const ActivationArgs& args, const Destination& to, const Shape& shape,
                       Stream stream) {
  run_producer<ActAndMul>(args, args.gate.dtype, to, launcher_for(args, to, shape, stream));
}

}  // namespace normkern
