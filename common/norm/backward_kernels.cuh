// Which backward kernels are compiled for a norm, and which of them takes a call.
#pragma once

#include "common/norm/backward.cuh"
#include "common/norm/tilings.cuh"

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
  constexpr unsigned kAll = kUsual<Statistics> | kForm;
  const auto try_two_slots = [&](auto rows, auto grad) {
    using T = decltype(rows);
    constexpr bool kLean = kForm != kGate && (kIs16Bit<T> || Statistics::kUsuallyBiased);
    return try_kernel(NormBackward<Statistics, T, decltype(grad), kAll>{},
                      std::conditional_t<kLean, BackwardLean, BackwardRoomy>{});
  };
  const auto try_typed = [&](auto type) {
    using T = decltype(type);
    if constexpr (kForm == kResidual && kIs16Bit<T>) {
      // With four slots there are registers for a bias or a residual, but not for both.
      constexpr unsigned kBiasOrResidual = Statistics::kUsuallyBiased ? kBias : kResidual;
      if (try_kernel(NormBackward<Statistics, T, T, kBiasOrResidual>{}, BackwardNarrow{},
                     BackwardWide{}))
        return true;
      // The usual mixtures: an fp32 residual, and an fp32 result under autocast.
      if (try_two_slots(float{}, T{}) || try_two_slots(T{}, float{})) return true;
    }
    if constexpr (kAll != kResidual || !kIs16Bit<T>) {
      if (try_two_slots(T{}, T{})) return true;
    }
    return false;
  };
  const DType narrower = args.rows.dtype == DType::kFloat32 ? args.grad.dtype : args.rows.dtype;
  const NormBackward<Statistics, Any, Any, kBias | kForm> general{args, &sums};
  using GeneralTiles =
      std::conditional_t<kForm == kGate, BackwardGated, BackwardGeneral<Statistics>>;
  with_type(narrower, try_typed) || launch.ragged_rows<GeneralTiles>(general) ||
      launch.streamed_rows(general);

  finish_column_sums(sums.weight, sums.bias, sums.rows, launch);
}

}  // namespace normkern
