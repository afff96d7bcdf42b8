#pragma once

#include "activation/activation.h"
#include "common/activations.cuh"
#include "common/engine/chunk.cuh"
#include "common/engine/grid.cuh"

namespace normkern {

template <class Function>
NORMKERN_DEVICE Values with_activation(Activation activation, Function function) {
  if (activation == Activation::kSilu) return function(Silu{});
  if (activation == Activation::kGelu) return function(Gelu{});
  return function(GeluTanh{});
}

template <class T>
struct ActAndMul {
  ActivationArgs args;

  template <class Row, class Store>
  NORMKERN_DEVICE void operator()(Row& row, Store store) const {
    const auto gate = row.template load<T>(args.gate);
    const auto up = row.template load<T>(args.up);
    store([&](Slot slot) {
      const Values x = unpack(gate(slot));
      const Values activated =
          with_activation(args.activation, [&](auto function) { return activate(function, x); });
      return round_to<T>(activated, args.gate.dtype) * unpack(up(slot));
    });
  }
};

}  // namespace normkern
