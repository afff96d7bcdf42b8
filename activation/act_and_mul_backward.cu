#include "activation/forward.cuh"
#include "common/engine/launch.cuh"

namespace normkern {
namespace {

template <class T>
struct ActAndMulBackward : ProgramDefaults {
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
      const Values activated = with_activation(args.forward.activation, [&](auto function) {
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

}  // namespace

void act_and_mul_backward(const ActivationBackwardArgs& args, const Shape& shape, Stream stream) {
  const bool aligned =
      all_aligned(args.forward.gate, args.forward.up, args.grad, args.grad_gate, args.grad_up);
  const Launcher launch{shape, {shape.rows, shape.width}, aligned, stream};
  with_type(args.grad.dtype, [&](auto type) {
    const ActAndMulBackward<decltype(type)> program{{}, args};
    launch.aligned_rows<Flexible<1>>(program) || launch.ragged_rows<Flexible<1>>(program);
  });
}

}  // namespace normkern
