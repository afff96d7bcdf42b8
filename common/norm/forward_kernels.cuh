// Which forward kernels are compiled for a norm, and which of them takes a call. The tilings and
// their register limits are the fastest that were measured on an H100 and an H200.
#pragma once

#include "common/norm/forward.cuh"
#include "common/stores.cuh"

namespace normkern {

constexpr unsigned kUngated = kBias | kResidual | kInputScale;
constexpr unsigned kProducer = kBias | kResidual | kRmsOutput;

struct NormCall {
  const NormArgs& args;
  const Destination& to;
  Launcher launch;

  NormCall(const NormArgs& args, const Destination& to, const Shape& shape, Stream stream)
      : args(args),
        to(to),
        launch(launcher_for(to, shape, /*op_reduces=*/true, {args.input, args.residual, args.gate},
                            all_aligned(args.input, args.weight, args.bias, args.residual,
                                        args.summed, args.input_scale, args.gate),
                            stream)) {}

  template <class Op, class Store, class... Choices>
  bool aligned() const {
    return accepts<Op, Store>() && launch.aligned_rows<Choices...>(pipeline<Op, Store>());
  }

  template <class Op, class Store, class... Choices>
  bool ragged() const {
    return accepts<Op, Store>() && launch.ragged_rows<Choices...>(pipeline<Op, Store>());
  }

  template <class Op, class Store>
  bool anywhere() const {
    return accepts<Op, Store>() && launch.streamed_rows(pipeline<Op, Store>());
  }

 private:
  template <class Op, class Store>
  bool accepts() const {
    return Op::accepts(args) && Store::accepts(to);
  }

  template <class Op, class Store>
  Pipeline<Op, Store> pipeline() const {
    return {Op{args}, Store(to, args.input.dtype)};
  }
};

// As in a diffusion model's modulated RMSNorm.
template <class Statistics, class T>
bool try_unusual_bias(const NormCall& call) {
  if constexpr (Statistics::kUsuallyBiased) {
    return false;
  } else {
    return call.aligned<Norm<Statistics, T, T, T, kBias>, PlainStore<T>, Lanes<2>, Bulk<T>>();
  }
}

// The kernels for inputs of type T that write a tensor.
template <class Statistics, class T>
bool try_plain_norm(const NormCall& call) {
  constexpr bool kBiased = Statistics::kUsuallyBiased;
  constexpr unsigned kBare = kUsual<Statistics> | (kIs16Bit<T> ? kShortcut : 0);
  using Bare = Norm<Statistics, T, T, T, kBare>;
  using Promoted = Norm<Statistics, T, T, float, kBare>;
  using Added = Norm<Statistics, T, T, T, kUsual<Statistics> | kResidual>;
  using Mixed = Norm<Statistics, T, T, Any, kUngated>;
  using Store = PlainStore<T>;
  if constexpr (kIs16Bit<T>) {
    using ForRaggedRows = Norm<Statistics, T, T, T, kBiased ? kBias : kBare>;
    using TwoSlots = Warps<2, kBiased ? 64 : 40>;
    using Wide = Bulk<T, kBiased ? 72 : 64>;
    // Four slots would leave these four lanes, and spread each load over twice the cache lines.
    const bool narrow = call.launch.shape.width <= 16 * kChunk;
    return call.aligned<Bare, Store, Lanes<2>, Lanes<3>, TwoSlots, Wide>() ||
           (narrow && call.ragged<ForRaggedRows, Store, Lanes<2, kBiased ? 64 : 48>>()) ||
           call.ragged<ForRaggedRows, Store, Lanes<4, 72>, Bulk<T, 72>>() ||
           call.aligned<Promoted, Store, Flexible<2>, Bulk<T>>() ||
           try_unusual_bias<Statistics, T>(call) ||
           call.aligned<Added, Store, Flexible<2>, Bulk<T, 72>>() ||
           call.aligned<Mixed, PlainStore<Any>, Flexible<2>>() ||
           call.aligned<Norm<Statistics, T, float, Any, kUngated>, Store, Flexible<2>>() ||
           call.ragged<Mixed, Store, Flexible<2>>();
  } else {
    return call.aligned<Bare, Store, Flexible<1>, Bulk<T>>() ||
           call.ragged<Bare, Store, Flexible<2>>() ||
           call.aligned<Mixed, PlainStore<Any>, Flexible<2>>();
  }
}

// The kernels for inputs of type T that quantise.
template <class Statistics, class T>
bool try_quantizing_norm(const NormCall& call) {
  using Store = QuantizingStore<T>;
  if constexpr (kIs16Bit<T>) {
    const auto try_parameters = [&](auto type) {
      constexpr bool kBiased = Statistics::kUsuallyBiased;
      constexpr unsigned kFeatures = kUsual<Statistics> | kRmsOutput | kShortcut;
      using Bare = Norm<Statistics, T, T, decltype(type), kFeatures>;
      using Added = Norm<Statistics, T, T, decltype(type), kFeatures | kResidual>;
      // Without a residual there are the fewest bytes to hide the arithmetic behind.
      using Narrow = Lanes<6, kBiased ? 128 : 80>;
      using Wide = Bulk<T, kBiased ? 72 : kIs16Bit<decltype(type)> ? 56 : 40>;
      return (call.launch.prefers_to<Flexible<2>, Narrow, Wide>() &&
              call.aligned<Bare, Store, Narrow, Wide>()) ||
             call.aligned<Added, Store, Flexible<2>>();
    };
    if (try_parameters(T{})) return true;
    // Models that are served with fp32 weights have RMS norms.
    if constexpr (!Statistics::kUsuallyBiased) {
      if (try_parameters(float{})) return true;
    }
  }
  return call.aligned<Norm<Statistics, T, float, Any, kProducer>, Store, Flexible<2>>() ||
         call.ragged<Norm<Statistics, T, T, Any, kProducer>, Store, Flexible<2>>();
}

// The last resorts, which take any dtypes, width and alignment.
template <class Statistics>
void run_plain_norm(const NormCall& call) {
  with_type(call.args.input.dtype,
            [&](auto type) { return try_plain_norm<Statistics, decltype(type)>(call); }) ||
      call.anywhere<Norm<Statistics, Any, Any, Any, kUngated>, PlainStore<Any>>();
}

template <class Statistics>
void run_quantizing_norm(const NormCall& call) {
  with_type(call.args.input.dtype,
            [&](auto type) { return try_quantizing_norm<Statistics, decltype(type)>(call); }) ||
      call.anywhere<Norm<Statistics, Any, Any, Any, kProducer>, QuantizingStore<Any>>();
}

}  // namespace normkern
