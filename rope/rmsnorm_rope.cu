#include "common/norm/forward.cuh"
#include "rmsnorm/statistics.cuh"
#include "rope/rotation.cuh"
#include "rope/stage.cuh"

namespace normkern {
namespace {

// The norm's result is rounded to the input's type first, which makes fused equal unfused.
template <class Turn, class Parameter>
struct NormThenRope : ProgramDefaults {
  using T = typename Turn::Element;
  using Op = Norm<RootMeanSquare, T, T, Parameter, 0>;

  // The angles are loaded along with the row, and in fp32 they take 16 registers for each slot.
  static constexpr int kRegisters = sizeof(typename Turn::Angles) > 32 ? 80 : 64;
  static constexpr int kSm12xRegisters = 96;

  template <class Row>
  static constexpr int kStagingBytes = Stage<T, Row>::kBytes;

  Operand out;
  Op norm;
  Turn turn;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    row.warm_up(*this);
    return [this, &row, normalize = norm.open(row), to = row.span(out).data,
            angles = turn.angles(row)] {
      using Staged = Stage<T, Row>;
      const auto held_angles = row.hold(angles);
      normalize([&](auto normed) {
        row.each(
            [&](Slot slot) { Staged::at(slot) = bit_cast<Vectors<T>>(pack<T>(normed(slot))); });
        Staged::wait_for_team();
        turn.write(row, in_global_memory(to), row.hold(turn.read(row, Staged::start())),
                   held_angles);
      });
    };
  }
};

}  // namespace

void rmsnorm_rope(const NormArgs& norm, const RopeArgs& args, const Operand& out,
                  const Shape& shape, Stream stream) {
  if (rmsnorm_rope_in_lanes(norm, args, out, shape, stream)) return;
  const Launcher launch =
      staging_launcher(shape, {shape.rows, shape.width}, all_aligned(norm.input, norm.weight, out),
                       stream, {norm.input});
  const auto program = [&](auto turn, auto parameter) {
    return NormThenRope<decltype(turn), decltype(parameter)>{{}, out, {norm}, turn};
  };
  with_rotation(
      args, norm.input.dtype,
      [&](auto turn) {
        using T = typename decltype(turn)::Element;
        return holds<T>(norm.weight)
                   ? launch.aligned_rows<Flexible<1>, Flexible<2>>(program(turn, T{}))
                   : launch.aligned_rows<Flexible<2, 128>>(program(turn, Any{}));
      },
      [&](auto turn) { return launch.ragged_rows<Flexible<2, 128>>(program(turn, Any{})); });
}

}  // namespace normkern
