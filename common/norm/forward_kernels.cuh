// Which forward kernels are compiled for a norm, and which of them takes a call.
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
        launch(launcher_for(to, shape, /*op_reduces=*/true,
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

// The kernels for inputs of type T that write a tensor.
template <class Statistics, class T>
bool try_plain_norm(const NormCall& call) {
  using Bare = Norm<Statistics, T, T, T, kUsual<Statistics>>;
  using Added = Norm<Statistics, T, T, T, kUsual<Statistics> | kResidual>;
  using Mixed = Norm<Statistics, T, T, Any, kUngated>;
  using Store = PlainStore<T>;
  if constexpr (kIs16Bit<T>) {
    return call.aligned<Bare, Store, Lanes<2>, Lanes<3>, Warps<2>, Bulk<T>>() ||
           call.ragged<Bare, Store, Lanes<2>, Lanes<4>, Bulk<T>>() ||
           call.aligned<Added, Store, Flexible<2>, Bulk<T>>() ||
           call.ragged<Added, Store, Flexible<2>>() ||
           call.aligned<Mixed, PlainStore<Any>, Flexible<1>, Bulk<T>>() ||
           call.aligned<Norm<Statistics, T, float, Any, kUngated>, Store, Flexible<2>>();
  } else {
    return call.aligned<Bare, Store, Flexible<1>, Bulk<T>>() ||
           call.ragged<Bare, Store, Flexible<2>>() ||
           call.aligned<Mixed, PlainStore<Any>, Flexible<2>>();
  }
}

// The kernels for inputs of type T that quantise.
template <class Statistics, class T>
bool try_quantizing_norm(const NormCall& call) {
  constexpr unsigned kFeatures = kUsual<Statistics> | kResidual | kRmsOutput;
  using Store = QuantizingStore<T>;
  if constexpr (kIs16Bit<T>) {
    if (call.aligned<Norm<Statistics, T, T, T, kFeatures>, Store, Flexible<2>, Bulk<T>>() ||
        call.aligned<Norm<Statistics, T, T, float, kFeatures>, Store, Flexible<2>, Bulk<T>>()) {
      return true;
    }
  }
  return call.aligned<Norm<Statistics, T, float, Any, kProducer>, Store, Flexible<2>>();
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
