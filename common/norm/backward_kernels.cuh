// Which backward kernels are compiled for a norm, and which of them takes a call.
#pragma once

#include "common/norm/backward.cuh"

#ifndef NK_BWD_SLOTS
#define NK_BWD_SLOTS 2
#endif

namespace normkern {

// `kForm` is kResidual or kGate: no norm has both.
template <class Statistics, Feature kForm>
void run_norm_backward(const NormBackwardArgs& args, const Shape& shape, const Workspace& workspace,
                       Stream stream) {
  Workload work{shape.rows, shape.width};
  work.reduces = work.persistent = true;
  const bool aligned = all_aligned(args.rows, args.grad, args.weight, args.bias, args.gate,
                                   args.grad_summed, args.grad_rows, args.grad_gate, args.grad_copy);
  const Launcher launch{shape, work, aligned, stream};
  ParameterSums sums{workspace, shape.width, {{}, args.grad_weight}, {{}, args.grad_bias}};

  constexpr unsigned kUsual = (Statistics::kUsuallyBiased ? kBias : 0) | kForm;
  const auto try_aligned = [&](auto rows_type, auto grad_type) {
    using Program = NormBackward<Statistics, decltype(rows_type), decltype(grad_type), kUsual>;
    return Program::accepts(args) && launch.aligned_rows<Flexible<NK_BWD_SLOTS>>(Program{args, &sums});
  };
  const auto try_typed = [&](auto type) {
    // An fp32 residual under a 16-bit gradient is the one usual mixture.
    if constexpr (kIs16Bit<decltype(type)> && kForm == kResidual) {
      if (try_aligned(float{}, type)) return true;
    }
    return try_aligned(type, type);
  };
  const NormBackward<Statistics, Any, Any, kBias | kForm> general{args, &sums};
  with_type(args.grad.dtype, try_typed) || launch.ragged_rows<Flexible<2>>(general) ||
      launch.streamed_rows(general);

  finish_column_sums(sums.weight, sums.bias, sums.groups, launch);
}

}  // namespace normkern
