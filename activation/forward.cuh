// The gated activations, as an op for any store.
#pragma once

#include "activation/activation.h"
#include "common/activations.cuh"
#include "common/stores.cuh"

namespace normkern {

template <class Function>
NORMKERN_DEVICE Values with_activation(Activation activation, Function function) {
  if (activation == Activation::kSilu) return function(Silu{});
  if (activation == Activation::kGelu) return function(Gelu{});
  return function(GeluTanh{});
}

// The halves of one tensor are not dense, but together they are.
inline LargeInputs large_inputs(const ActivationArgs& args) {
  Operand both = args.gate, from_up = args.up;
  both.width = from_up.width = 2 * args.gate.width;
  const bool halves = args.up.data == args.gate.data + args.gate.row_bytes() && from_up.dense();
  return halves ? LargeInputs{both} : LargeInputs{args.gate, args.up};
}

inline Launcher launcher_for(const ActivationArgs& args, const Destination& to, const Shape& shape,
                             Stream stream) {
  Launcher launch = launcher_for(to, shape, /*op_reduces=*/false, large_inputs(args),
                                 all_aligned(args.gate, args.up), stream);
  // The exact GELU takes several times the instructions of the others.
  launch.work.steady &= args.activation != Activation::kGelu;
  return launch;
}

template <class T>
struct ActAndMul {
  ActivationArgs args;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return [this, &row, gate = row.template read<T>(args.gate),
            up = row.template read<T>(args.up)](auto store) {
      const auto held_gate = row.hold(gate);
      const auto held_up = row.hold(up);
      store([&](Slot slot) {
        const Values x = unpack(held_gate(slot));
        const Values activated =
            with_activation(args.activation, [&](auto function) { return activate(function, x); });
        return pack<T>(activated, args.gate.dtype) * Chunk<T>(held_up(slot));
      });
    };
  }
};

}  // namespace normkern
