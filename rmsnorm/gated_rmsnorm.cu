#include "common/norm/forward_kernels.cuh"
#include "rmsnorm/rmsnorm.h"
#include "rmsnorm/statistics.cuh"

namespace normkern {

void gated_rmsnorm(const NormArgs& args, const Destination& to, const Shape& shape, Stream stream) {
  const NormCall call{RootMeanSquare::kReductions, args, to, shape, stream};
  const auto try_typed = [&](auto type) {
    using T = decltype(type);
    using Uniform = Norm<RootMeanSquare, T, T, T, kGate>;
    using Mixed = Norm<RootMeanSquare, T, T, Any, kGate>;
    return call.aligned<Uniform, PlainStore<T>, Flexible<1>, AnyWidthRoomy>() ||
           call.aligned<Mixed, PlainStore<T>, AnyWidthRoomy>() ||
           call.ragged<Mixed, PlainStore<T>, AnyWidthRoomy>();
  };
  with_type(args.input.dtype, try_typed) ||
      call.anywhere<Norm<RootMeanSquare, Any, Any, Any, kGate | kBias>, PlainStore<Any>>();
}

}  // namespace normkern
