#include "rope/rotation.cuh"

namespace normkern {
namespace {

template <class Turn>
struct Rope : ProgramDefaults {
  Operand input, out;
  Turn turn;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return [this, &row, from = row.span(input).data, to = row.span(out).data,
            angles = turn.angles(row)] {
      const auto pairs = row.hold(turn.read(row, in_global_memory(from)));
      turn.write(row, in_global_memory(to), pairs, row.hold(angles));
    };
  }
};

}  // namespace

void rope(const RopeArgs& args, const Operand& input, const Operand& out, const Shape& shape,
          Stream stream) {
  const Launcher launch{shape, {shape.rows, shape.width}, all_aligned(input, out), stream, {input}};
  const auto program = [&](auto turn) { return Rope<decltype(turn)>{{}, input, out, turn}; };
  with_rotation(
      args, input.dtype,
      [&](auto turn) { return launch.aligned_rows<Flexible<1>, Flexible<2>>(program(turn)); },
      [&](auto turn) { return launch.ragged_rows<Flexible<1>>(program(turn)); });
}

}  // namespace normkern
