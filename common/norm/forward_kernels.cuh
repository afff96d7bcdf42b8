// Which forward kernels are compiled for a norm, and which of them takes a call.
#pragma once

#include "common/norm/forward.cuh"
#include "common/norm/tilings.cuh"
#include "common/stores.cuh"

namespace normkern {

constexpr unsigned kUngated = kBias | kResidual | kInputScale;
constexpr unsigned kProducer = kBias | kResidual | kRmsOutput;

struct NormCall {
  const NormArgs& args;
  const Destination& to;
  Launcher launch;

  NormCall(int reductions, const NormArgs& args, const Destination& to, const Shape& shape,
           Stream stream)
      : args(args),
        to(to),
        launch(launcher_for(to, shape, reductions, {args.input, args.residual, args.gate},
                            all_aligned(args.input, args.weight, args.bias, args.residual,
                                        args.summed, args.input_scale, args.gate),
                            stream)) {}

  // For kernels that have a streamed one of their own kind after them.
  NormCall unless_streaming_pays() const {
    NormCall call = *this;
    call.launch.work.can_stream = true;
    return call;
  }

  template <class Op, class Store, class... Choices>
  bool aligned() const {
    return accepts<Op, Store>() && launch.aligned_rows<Choices...>(pipeline<Op, Store>());
  }

  template <class Op, class Store, class... Choices>
  bool ragged() const {
    return accepts<Op, Store>() && launch.ragged_rows<Choices...>(pipeline<Op, Store>());
  }

  template <class Op, class Store, class Tiles>
  bool streamed() const {
    return accepts<Op, Store>() && launch.streamed<Aligned, Tiles>(pipeline<Op, Store>());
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
    using Biased = Norm<Statistics, T, T, T, kBias>;
    return call.aligned<Biased, PlainStore<T>, Narrow, Wide<Statistics>>();
  }
}

// The kernels for inputs of type T that write a tensor.
template <class Statistics, class T>
bool try_plain_norm(const NormCall& call) {
  constexpr bool kBiased = Statistics::kUsuallyBiased;
  constexpr unsigned kBare = kUsual<Statistics> | (kIs16Bit<T> ? kShortcut : 0);
  using Bare = Norm<Statistics, T, T, T, kBare>;
  using Streamed = Norm<Statistics, T, T, T, kUsual<Statistics>>;
  using Promoted = Norm<Statistics, T, T, float, kBare>;
  using Added = Norm<Statistics, T, T, T, kUsual<Statistics> | kResidual>;
  using Mixed = Norm<Statistics, T, T, Any, kUngated>;
  using Store = PlainStore<T>;
  if constexpr (kIs16Bit<T>) {
    using ForRaggedRows = Norm<Statistics, T, T, T, kBiased ? kBias : kBare>;
    const bool narrow = call.launch.shape.width <= 16 * kChunk;
    return call.unless_streaming_pays()
               .aligned<Bare, Store, Narrow, NarrowInThirds, Medium<Statistics>,
                        Wide<Statistics>>() ||
           call.streamed<Streamed, Store, Endless<T>>() ||
           (narrow && call.ragged<ForRaggedRows, Store, RaggedNarrow<Statistics>>()) ||
           call.ragged<ForRaggedRows, Store, RaggedMedium, RaggedWide<Statistics>>() ||
           call.aligned<Promoted, Store, AnyWidth, WidePromoted<Statistics>>() ||
           try_unusual_bias<Statistics, T>(call) ||
           call.aligned<Added, Store, AnyWidth, WideAdded>() ||
           call.aligned<Mixed, PlainStore<Any>, AnyWidth>() ||
           call.aligned<Norm<Statistics, T, float, Any, kUngated>, Store, AnyWidthRoomy>() ||
           call.ragged<Mixed, Store, AnyWidthRoomy>();
  } else {
    return call.aligned<Bare, Store, Fp32Narrow, Fp32Wide>() ||
           call.streamed<Streamed, Store, Endless<T>>() || call.ragged<Bare, Store, AnyWidth>() ||
           call.aligned<Mixed, PlainStore<Any>, AnyWidthRoomy>();
  }
}

// The kernels for inputs of type T that quantise.
template <class Statistics, class T>
bool try_quantizing_norm(const NormCall& call) {
  using Store = QuantizingStore<T>;
  if constexpr (kIs16Bit<T>) {
    const auto try_parameters = [&](auto type) {
      constexpr unsigned kFeatures = kUsual<Statistics> | kRmsOutput | kShortcut;
      using Bare = Norm<Statistics, T, T, decltype(type), kFeatures>;
      using Added = Norm<Statistics, T, T, decltype(type), kFeatures | kResidual>;
      using InLanes = QuantizedNarrow<Statistics>;
      using InWarps = QuantizedWide<Statistics, decltype(type)>;
      return (call.launch.prefers_to<AnyWidth, InLanes, InWarps>() &&
              call.aligned<Bare, Store, InLanes, InWarps>()) ||
             call.aligned<Added, Store, AnyWidth>();
    };
    if (try_parameters(T{})) return true;
    // Models that are served with fp32 weights have RMS norms.
    if constexpr (!Statistics::kUsuallyBiased) {
      if (try_parameters(float{})) return true;
    }
  }
  return call.aligned<Norm<Statistics, T, float, Any, kProducer>, Store, AnyWidth>() ||
         call.ragged<Norm<Statistics, T, T, Any, kProducer>, Store, AnyWidthRoomy>();
}

// The last resorts, which take any dtypes, width and alignment.
template <class Statistics>
void run_plain_norm(const NormArgs& args, const Destination& to, const Shape& shape, Stream stream,
                    bool little_arithmetic = false) {
  NormCall call{Statistics::kReductions, args, to, shape, stream};
  call.launch.work.little_arithmetic = little_arithmetic && call.launch.is_aligned();
  with_type(args.input.dtype,
            [&](auto type) { return try_plain_norm<Statistics, decltype(type)>(call); }) ||
      call.anywhere<Norm<Statistics, Any, Any, Any, kUngated>, PlainStore<Any>>();
}

template <class Statistics>
void run_quantizing_norm(const NormArgs& args, const Destination& to, const Shape& shape,
                         Stream stream) {
  const NormCall call{Statistics::kReductions, args, to, shape, stream};
  with_type(args.input.dtype,
            [&](auto type) { return try_quantizing_norm<Statistics, decltype(type)>(call); }) ||
      call.anywhere<Norm<Statistics, Any, Any, Any, kProducer>, QuantizingStore<Any>>();
}

}  // namespace normkern
