#include "activation/forward.cuh"
#include "common/stores.cuh"

namespace normkern {

void act_and_mul_quant(const ActivationArgs& args, const Destination& to, const Shape& shape,
                       Stream stream) {
  const Launcher launch = launcher_for(args, to, shape, stream);
  const DType dtype = args.gate.dtype;
  if (args.gating.is_plain()) return run_producer<ActAndMul>(args, dtype, to, launch);

  const auto pipeline = [&](auto type) {
    using T = decltype(type);
    return Pipeline(GeneralActAndMul<T>{args}, QuantizingStore<T>(to, dtype));
  };
  const auto try_typed = [&](auto type) {
    if constexpr (kIs16Bit<decltype(type)>) return launch.aligned_rows<Flexible<2>>(pipeline(type));
    return false;
  };
  with_type(dtype, try_typed) || launch.streamed_rows(pipeline(Any{}));
}

}  // namespace normkern
