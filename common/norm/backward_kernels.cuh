// Which backward kernels are compiled for a norm, and which of them takes a call.
#pragma once

#include "common/norm/backward.cuh"

namespace normkern {

// `kForm` is kResidual or kGate: no norm has both.
template <class Statistics, Feature kForm>
void run_norm_backward(const NormBackwardArgs& args, const Shape& shape, const Workspace& workspace,
                       Stream stream) {
  Workload work{shape.rows, shape.width};
  work.reduces = work.persistent = true;
  const bool aligned =
      all_aligned(args.rows, args.grad, args.weight, args.bias, args.gate, args.grad_summed,
                  args.grad_rows, args.grad_gate, args.grad_copy);
  const LargeInputs inputs{args.rows, args.grad, kForm == kGate ? args.gate : args.grad_summed};
  const Launcher launch{shape, work, aligned, stream, inputs};
  ParameterSums sums{workspace, shape.width, {{}, args.grad_weight}, {{}, args.grad_bias}};

  const auto try_kernel = [&](auto program, auto... tilings) {
    program.args = args;
    program.sums_on_host = &sums;
    return program.accepts(args) && launch.aligned_rows<decltype(tilings)...>(program);
  };
  const auto try_typed = [&](auto type) {
    using T = decltype(type);
    constexpr unsigned kAll = kUsual<Statistics> | kForm;
    if constexpr (kForm == kResidual && kIs16Bit<T>) {
      // With four slots there are registers for a bias or a residual, but not for both.
      constexpr unsigned kFew = Statistics::kUsuallyBiased ? kBias : kResidual;
      if (try_kernel(NormBackward<Statistics, T, T, kFew>{}, Lanes<4>{}, Bulk<T>{})) return true;
      // The usual mixtures: an fp32 residual, and an fp32 result under autocast.
      if (try_kernel(NormBackward<Statistics, float, T, kAll>{}, Flexible<2>{})) return true;
      if (try_kernel(NormBackward<Statistics, T, float, kAll>{}, Flexible<2>{})) return true;
    }
    if constexpr (kAll != kResidual || !kIs16Bit<T>) {
      if (try_kernel(NormBackward<Statistics, T, T, kAll>{}, Flexible<2>{})) return true;
    }
    return false;
  };
  const DType narrower = args.rows.dtype == DType::kFloat32 ? args.grad.dtype : args.rows.dtype;
  const NormBackward<Statistics, Any, Any, kBias | kForm> general{args, &sums};
  with_type(narrower, try_typed) || launch.ragged_rows<Flexible<2>>(general) ||
      launch.streamed_rows(general);

  finish_column_sums(sums.weight, sums.bias, sums.rows, launch);
}

}  // namespace normkern
