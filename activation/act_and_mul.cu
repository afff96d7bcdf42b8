#include "activation/forward.cuh"
#include "common/stores.cuh"

namespace normkern {

void act_and_mul(const ActivationArgs& args, const Destination& to, const Shape& shape,
                 Stream stream) {
  const Launcher launch = launcher_for(args, to, shape, stream);
  with_type(args.gate.dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = [&](auto op) {
      const Pipeline pipeline(op, PlainStore<T>(to, args.gate.dtype));
      return launch.aligned_rows<Flexible<1>, Flexible<2>>(pipeline) ||
             launch.ragged_rows<Flexible<2>>(pipeline);
    };
    args.gating.is_plain() ? run(ActAndMul<T>{args}) : run(GeneralActAndMul<T>{args});
  });
}

}  // namespace normkern
