// Which backward kernels are compiled for a norm, and which of them takes a call.
#pragma once

#include "common/norm/backward.cuh"
#include "common/norm/measure.cuh"
#include "common/norm/tilings.cuh"

namespace normkern {

// `kForm` is kResidual or kGate: no norm has both.
template <class Statistics, Feature kForm>
class BackwardCall {
 public:
  BackwardCall(const NormBackwardArgs& args, const Shape& shape, Stream stream)
      : args_(args),
        launch_{shape,
                {shape.rows, shape.width, Statistics::kReductions},
                all_aligned(args.rows, args.grad, args.weight, args.bias, args.gate,
                            args.grad_summed, args.grad_rows, args.grad_gate, args.grad_copy),
                stream,
                {args.rows, args.grad, kForm == kGate ? args.gate : args.grad_summed}},
        sums_{launch_.stream, shape.width, {{}, args.grad_weight}, {{}, args.grad_bias}} {
    launch_.work.persistent = true;
  }

  void run() {
    const DType narrower =
        args_.rows.dtype == DType::kFloat32 ? args_.grad.dtype : args_.rows.dtype;
    with_type(narrower, [&](auto type) { return typed<decltype(type)>(); }) ||
        ragged<Any, kBias | kForm>();
    finish_column_sums(sums_.weight, sums_.bias, sums_.rows, launch_);
  }

 private:
  static constexpr unsigned kAll = kUsual<Statistics> | kForm;
  using General = std::conditional_t<kForm == kGate, BackwardGated, BackwardGeneral<Statistics>>;

  template <class T>
  bool typed() {
    if constexpr (kForm == kGate) {
      return two_slots<T, T>();
    } else {
      return aligned_at_once<T>() || in_two_steps<Aligned, T, kAll>() ||
             ragged<T, kUsual<Statistics>>();
    }
  }

  template <class T>
  bool aligned_at_once() {
    if constexpr (kIs16Bit<T>) {
      // With four slots there are registers for a bias or a residual, but not for both.
      constexpr unsigned kEither = Statistics::kUsuallyBiased ? kBias : kResidual;
      if (launch_.prefers_to<BackwardLean, BackwardNarrow, BackwardWide>() &&
          at_once<Aligned, T, T, kEither, BackwardNarrow, BackwardWide>()) {
        return true;
      }
      // The usual mixtures: an fp32 residual, and an fp32 result under autocast.
      if (two_slots<float, T>() || two_slots<T, float>()) return true;
    }
    return two_slots<T, T>();
  }

  template <class T, unsigned kFeatures>
  bool ragged() {
    return at_once<Ragged, T, T, kFeatures, General>() || in_two_steps<Ragged, T, kFeatures>();
  }

  template <class T, class Grad>
  bool two_slots() {
    constexpr bool kLean = kForm != kGate && (kIs16Bit<T> || Statistics::kUsuallyBiased);
    using Tiles = std::conditional_t<kLean, BackwardLean, BackwardRoomy>;
    return at_once<Aligned, T, Grad, kAll, Tiles>();
  }

  template <class Access, class T, class Grad, unsigned kFeatures, class... Choices>
  bool at_once() {
    const NormBackward<Statistics, T, Grad, kFeatures> program{args_, &sums_};
    return program.accepts(args_) && launch_.resident<Access, Choices...>(program);
  }

  // For rows that are too wide to keep. Once a row is measured its blocks need not meet, so any
  // number of them can share it.
  template <class Access, class T, unsigned kFeatures>
  bool in_two_steps() {
    NormBackward<Statistics, T, T, kFeatures | kMeasured> program{args_, &sums_};
    if (!program.accepts(args_) || !launch_.allows<Access>()) return false;
    program.measured = measure_rows<Statistics, kForm>(args_, launch_);
    launch_.work.reductions = 0;
    return launch_.resident<Access, General>(program);
  }

  const NormBackwardArgs& args_;
  Launcher launch_;
  ParameterSums sums_;
};

}  // namespace normkern
