// The gated activations, as an op for any store.
#pragma once

#include "activation/gating.cuh"
#include "common/stores.cuh"

namespace normkern {

// The halves of one tensor are not dense, but together they are.
inline LargeInputs large_inputs(const ActivationArgs& args) {
  if (args.gating.interleaved) return {args.gate};
  const bool gate_first = args.gate.data < args.up.data;
  Operand both = gate_first ? args.gate : args.up, later = gate_first ? args.up : args.gate;
  both.width = later.width = 2 * args.gate.width;
  const bool halves = later.data == both.data + args.gate.row_bytes() && later.dense();
  return halves ? LargeInputs{both} : LargeInputs{args.gate, args.up};
}

inline Launcher launcher_for(const ActivationArgs& args, const Destination& to, const Shape& shape,
                             Stream stream) {
  Launcher launch = launcher_for(to, shape, /*op_reductions=*/0, large_inputs(args),
                                 all_aligned(args.gate, args.up), stream);
  // The exact GELU takes several times the instructions of the others.
  launch.work.saturates_dram &= args.gating.activation != Activation::kGelu;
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
        const Values activated = with_activation(
            args.gating.activation, [&](auto function) { return activate(function, x); });
        return pack<T>(activated, args.gate.dtype) * Chunk<T>(held_up(slot));
      });
    };
  }
};

// The same with every option of `Gating`. Most models use none, and are spared their cost.
template <class T>
struct GeneralActAndMul {
  ActivationArgs args;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return [this, &row, first = row.template read<T>(args.gate),
            second = row.template read<T>(args.up)](auto store) {
      // A slot of an interleaved row's result comes from two neighbouring chunks.
      const int spread = args.gating.interleaved ? 2 : 1;
      const auto source_of = [=](Slot slot, int part) {
        return Slot{slot.index, slot.column * spread + part * (spread - 1) * kChunk,
                    slot.offset * spread};
      };
      const auto held_first = row.hold([&](Slot slot) { return first(source_of(slot, 0)); });
      const auto held_second = row.hold([&](Slot slot) { return second(source_of(slot, 1)); });
      store([&](Slot slot) {
        const Values a = unpack(held_first(slot)), b = unpack(held_second(slot));
        return gated<T>(args.gating.interleaved ? separate(a, b) : GateValues{a, b}, args.gating,
                        args.gate.dtype);
      });
    };
  }
};

}  // namespace normkern
