#include "rope/lanes.cuh"

namespace normkern {
namespace {

template <class Turn>
struct Rope : ProgramDefaults {
  static constexpr int kSm12xRegisters = 72;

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

template <class Turn>
struct RopeOfHeads : ProgramDefaults {
  using T = typename Turn::Element;
  Operand input, out;
  Turn turn;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return [this, &row, source = row.template read<T>(input), to = row.span(out),
            load_angles = turn.open(row)] {
      const auto x = row.hold(source);
      const auto rotate = load_angles();
      row.template write<T>(to, [&](Slot slot) { return rotate(x(slot)); });
    };
  }
};

bool rope_of_heads(const JoinedHeads& call, Stream stream) {
  return with_lane_rotation(call.args, call.input, [&](auto turn) {
    return call.launcher(stream).aligned_rows<Warps<1>, Warps<4>>(
        RopeOfHeads<decltype(turn)>{{}, call.input, call.out, turn});
  });
}

}  // namespace

void rope(const RopeArgs& args, const Operand& input, const Operand& out, const Shape& shape,
          Stream stream) {
  const auto joined = JoinedHeads::of(args, input, out, shape);
  if (joined && rope_of_heads(*joined, stream)) return;
  const Launcher launch{shape, {shape.rows, shape.width}, all_aligned(input, out), stream, {input}};
  const auto program = [&](auto turn) { return Rope<decltype(turn)>{{}, input, out, turn}; };
  with_rotation(
      args, input.dtype,
      [&](auto turn) { return launch.aligned_rows<Flexible<1>, Flexible<2>>(program(turn)); },
      [&](auto turn) { return launch.ragged_rows<Flexible<1>>(program(turn)); });
}

}  // namespace normkern
