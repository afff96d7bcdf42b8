// The arithmetic of a gate, for the forward and the backward pass.
#pragma once

#include "activation/activation.h"
#include "common/activations.cuh"
#include "common/engine/chunk.cuh"

namespace normkern {

template <class Function>
NORMKERN_DEVICE Values with_activation(Activation activation, Function function) {
  if (activation == Activation::kSilu) return function(Silu{});
  if (activation == Activation::kGelu) return function(Gelu{});
  return function(GeluTanh{});
}

struct GateValues {
  Values gate, up;
};

// Sixteen neighbouring columns of an interleaved row.
NORMKERN_DEVICE GateValues separate(const Values& low, const Values& high) {
  GateValues parts;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const Values& from = i < kChunk / 2 ? low : high;
    parts.gate.at[i] = from.at[2 * i % kChunk];
    parts.up.at[i] = from.at[2 * i % kChunk + 1];
  }
  return parts;
}

// The limit as eager code applies it: clamping a 16-bit tensor rounds the result, and so the limit.
template <class T>
NORMKERN_DEVICE float rounded_limit(const Gating& gating, DType dtype) {
  return round_to<T>(Values{{gating.limit}}, dtype).at[0];
}

NORMKERN_DEVICE GateValues limited(const GateValues& in, float limit) {
  return {map([=](float gate) { return at_most(gate, limit); }, in.gate),
          map([=](float up) { return -at_most(-at_most(up, limit), limit); }, in.up)};
}

// With every option of `Gating`. Where `T` is Any, the last rounding is left to the store.
template <class T>
NORMKERN_DEVICE Chunk<T> gated(const GateValues& given, const Gating& gating, DType dtype) {
  const GateValues in = limited(given, rounded_limit<T>(gating, dtype));
  Chunk<T> activated;
  if (gating.alpha != 1.0f) {
    const Values sigmoid = activate(Sigmoid{}, round_to<T>(in.gate * gating.alpha, dtype));
    activated = pack<T>(in.gate * round_to<T>(sigmoid, dtype), dtype);
  } else {
    activated = pack<T>(
        with_activation(gating.activation, [&](auto act) { return activate(act, in.gate); }),
        dtype);
  }
  // Adding a negative zero changes nothing, not even the sign of a zero.
  return activated * pack<T>(in.up + (gating.up_offset == 0 ? -0.0f : gating.up_offset), dtype);
}

// The same for one value. The compiler drops the rest of the chunk.
NORMKERN_DEVICE float gated(float gate, float up, const Gating& gating, DType dtype) {
  return unpack(gated<Any>({{{gate}}, {{up}}}, gating, dtype)).at[0];
}

}  // namespace normkern
