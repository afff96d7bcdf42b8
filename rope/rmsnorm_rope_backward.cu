#include "common/norm/backward.cuh"
#include "rmsnorm/statistics.cuh"
#include "rope/rotation.cuh"
#include "rope/stage.cuh"

namespace normkern {
namespace {

// Turns the gradient of the rotation's result back, for the norm's backward pass.
template <class Turn>
struct TurnedBack {
  using T = typename Turn::Element;
  Turn turn;

  template <class Pairs, class Angles>
  struct Loaded {
    Pairs pairs;
    Angles angles;
  };

  template <class, class Row>
  NORMKERN_DEVICE auto load(const Row& row, const Operand& grad) const {
    const auto pairs = row.hold(turn.read(row, in_global_memory(row.span(grad).data)));
    const auto angles = row.hold(turn.angles(row));
    return Loaded<std::decay_t<decltype(pairs)>, std::decay_t<decltype(angles)>>{pairs, angles};
  }

  template <class Row, class Given>
  NORMKERN_DEVICE auto finish(const Row& row, const Given& loaded) const {
    using Staged = Stage<T, Row>;
    Staged::wait_for_team();  // The previous row may still be in use.
    turn.write(row, Staged::start(), loaded.pairs, loaded.angles);
    Staged::wait_for_team();
    return row.hold([&](Slot slot) {
      const Vectors<T> staged = Staged::at(slot);
      return row.trim(bit_cast<Chunk<T>>(staged), slot);
    });
  }
};

}  // namespace

void rmsnorm_rope_backward(const NormBackwardArgs& norm, const RopeArgs& args, const Shape& shape,
                           Stream stream) {
  Workload work{shape.rows, shape.width};
  work.persistent = true;
  const bool aligned = all_aligned(norm.rows, norm.grad, norm.weight, norm.grad_rows);
  const Launcher launch = staging_launcher(shape, work, aligned, stream, {norm.rows, norm.grad});
  ParameterSums sums{stream, shape.width, {{}, norm.grad_weight}, {}};
  const auto program = [&](auto turn) {
    using Turn = decltype(turn);
    using T = typename Turn::Element;
    return NormBackward<RootMeanSquare, T, T, 0, TurnedBack<Turn>>{norm, &sums, {}, {}, {turn}};
  };
  with_rotation(
      args, norm.rows.dtype,
      [&](auto turn) {
        return launch.aligned_rows<Flexible<1, 96>, Flexible<2, 168>>(program(turn));
      },
      [&](auto turn) { return launch.ragged_rows<Flexible<2, 128>>(program(turn)); });
  finish_column_sums(sums.weight, sums.bias, sums.rows, launch);
}

}  // namespace normkern
