#include "activation/gating.cuh"
#include "common/engine/launch.cuh"

namespace normkern {
namespace {

template <class T>
struct ActAndMulBackward : ProgramDefaults {
  static constexpr int kSm12xRegisters = 72;
  ActivationBackwardArgs args;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return [this, &row, gate = row.template read<T>(args.forward.gate),
            up = row.template read<T>(args.forward.up), grad = row.template read<T>(args.grad)] {
      const auto held_gate = row.hold(gate);
      const auto held_up = row.hold(up);
      differentiate(row, held_gate, held_up, row.hold(grad));
    };
  }

  template <class Row, class Source>
  NORMKERN_DEVICE void differentiate(Row& row, const Source& gate, const Source& up,
                                     const Source& grad) const {
    // Value and slope are taken together, as they share their costly part.
    Held<Chunk<T>, Row::kSlots> of_gate, of_up;
    row.each([&](Slot slot) {
      const Values x = unpack(gate(slot)), incoming = unpack(grad(slot));
      Values slope;
      const Values activated = with_activation(args.forward.gating.activation, [&](auto function) {
        slope = slope_of(function, x);
        return activate(function, x);
      });
      of_gate.items[slot.index] = pack<T>(incoming * unpack(up(slot)) * slope);
      of_up.items[slot.index] = pack<T>(incoming * activated);
    });
    row.template writer<T>(args.grad_gate)(of_gate);
    row.template writer<T>(args.grad_up)(of_up);
  }
};

// The same with every option of `Gating`. It walks an interleaved row at its full width, so that
// each slot has four gates beside their four factors, and needs half a chunk of the gradient.
template <class T, bool kInterleaved>
struct GeneralActAndMulBackward : ProgramDefaults {
  static constexpr int kSm12xRegisters = 96;
  ActivationBackwardArgs args;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return [this, &row, gate = row.template read<T>(args.forward.gate),
            up = row.template read<T>(args.forward.up), grad = row.template read<T>(args.grad)] {
      if constexpr (kInterleaved) {
        const auto packed = row.hold(gate);
        const auto grads = row.hold([&](Slot slot) {
          return grad(Slot{slot.index, slot.column / (2 * kChunk) * kChunk, slot.offset / 2});
        });
        row.template writer<T>(args.grad_gate)([&](Slot slot) {
          return of_interleaved(unpack(packed(slot)), unpack(grads(slot)),
                                slot.column / kChunk % 2);
        });
      } else {
        const auto gates = row.hold(gate), ups = row.hold(up), grads = row.hold(grad);
        const auto found = row.hold([&](Slot slot) {
          return differentiate({unpack(gates(slot)), unpack(ups(slot))}, unpack(grads(slot)));
        });
        row.template writer<T>(args.grad_gate)([&](Slot slot) { return found(slot).gate; });
        row.template writer<T>(args.grad_up)([&](Slot slot) { return found(slot).up; });
      }
    };
  }

  // Only the first half of each `Values` counts here, and the compiler drops the rest.
  NORMKERN_DEVICE Values of_interleaved(const Values& packed, Values grad, bool upper) const {
    constexpr int kPairs = kChunk / 2;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) grad.at[i] = upper ? grad.at[kPairs + i] : grad.at[i];
    const GateValues found = differentiate(separate(packed, packed), grad);
    Values joined;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) joined.at[i] = (i % 2 ? found.up : found.gate).at[i / 2];
    return joined;
  }

  NORMKERN_DEVICE GateValues differentiate(const GateValues& given, const Values& grad) const {
    const Gating& gating = args.forward.gating;
    const GateValues in = limited(given, rounded_limit<T>(gating, args.grad.dtype));
    Values slope, activated;
    if (gating.activation == Activation::kSilu) {
      const Values scaled = in.gate * gating.alpha;
      slope = slope_of(Silu{}, scaled);
      activated = in.gate * activate(Sigmoid{}, scaled);
    } else {
      activated = with_activation(gating.activation, [&](auto function) {
        slope = slope_of(function, in.gate);
        return activate(function, in.gate);
      });
    }
    const auto unless_limited = [](float gradient, float before, float after) {
      return fabsf(before) > fabsf(after) ? 0.0f : gradient;
    };
    return {map(unless_limited, grad * (in.up + gating.up_offset) * slope, given.gate, in.gate),
            map(unless_limited, grad * activated, given.up, in.up)};
  }
};

}  // namespace

void act_and_mul_backward(const ActivationBackwardArgs& args, const Shape& shape, Stream stream) {
  const bool aligned =
      all_aligned(args.forward.gate, args.forward.up, args.grad, args.grad_gate, args.grad_up);
  Shape walked = shape;
  walked.width = args.forward.gate.width;
  const Launcher launch{
      walked, {walked.rows, walked.width}, aligned && shape.width % kChunk == 0, stream};
  with_type(args.grad.dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = [&](auto program, auto tiles) {
      program.args = args;
      return launch.aligned_rows<decltype(tiles)>(program) ||
             launch.ragged_rows<Flexible<1>>(program);
    };
    if (args.forward.gating.is_plain()) return run(ActAndMulBackward<T>{}, Flexible<1>{});
    if (args.forward.gating.interleaved)
      return run(GeneralActAndMulBackward<T, true>{}, Flexible<2>{});
    return run(GeneralActAndMulBackward<T, false>{}, Flexible<1>{});
  });
}

}  // namespace normkern
