#include "activation/forward.cuh"
#include "common/stores.cuh"

namespace normkern {

void act_and_mul_quant(const ActivationArgs& args, const Destination& to, const Shape& shape,
                       Stream stream) {
  const bool aligned = all_aligned(args.gate, args.up);
  run_producer<ActAndMul>(
      args, args.gate.dtype, to,
      launcher_for(to, shape, /*op_reduces=*/false, large_inputs(args), aligned, stream));
}

}  // namespace normkern
