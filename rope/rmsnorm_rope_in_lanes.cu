#include "common/norm/forward.cuh"
#include "rmsnorm/statistics.cuh"
#include "rope/lanes.cuh"

namespace normkern {
namespace {

template <class T>
using PlainNorm = Norm<RootMeanSquare, T, T, T, 0>;

// One slot of the lanes that share a head, which a norm takes for a whole row.
struct Head {
  Slot slot;
  int lanes;
  float inverse;

  NORMKERN_DEVICE float inverse_width() const { return inverse; }

  template <class Source>
  NORMKERN_DEVICE Floats<1> sum(Source terms) const {
    return {across_lanes<kWarp>(terms(slot).at[0], Add{}, lanes)};
  }
};

// In both programs the norm's result is rounded to T first, which makes fused equal unfused.
template <class Turn>
struct NormOfEachHead : ProgramDefaults {
  using T = typename Turn::Element;
  Operand out;
  PlainNorm<T> norm;
  Turn turn;
  float inverse_head_width;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    row.warm_up(*this);
    return [this, &row, input = row.template read<T>(norm.args.input), to = row.span(out),
            load_angles = turn.open(row)] {
      const auto x = row.hold(input);
      const Span weights{norm.args.weight.data, norm.args.weight.width};
      const Chunk<T> weight = Aligned::load<T>(weights, turn.slot_in_head(row));
      const auto rotate = load_angles();
      const auto absent = [](Slot) { return Chunk<T>{}; };
      row.template write<T>(to, [&](Slot slot) {
        Head head{slot, turn.head_lanes(), inverse_head_width};
        Chunk<T> normed;
        norm.normalize(
            head, x, absent, [&](Slot) { return weight; }, absent,
            [&](auto result) { normed = pack<T>(result(slot)); });
        return rotate(normed);
      });
    };
  }
};

template <class Turn>
struct NormAcrossHeads : ProgramDefaults {
  using T = typename Turn::Element;
  static constexpr int kRegisters = 80;
  static constexpr int kSm12xRegisters = 96;

  Operand out;
  PlainNorm<T> norm;
  Turn turn;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    row.warm_up(*this);
    return
        [this, &row, normalize = norm.open(row), to = row.span(out), load_angles = turn.open(row)] {
          normalize([&](auto normed) {
            const auto rotate = load_angles();
            row.template write<T>(to, [&](Slot slot) { return rotate(pack<T>(normed(slot))); });
          });
        };
  }
};

bool of_each_head(NormArgs norm, const JoinedHeads& call, Stream stream) {
  norm.input = call.input;
  return with_lane_rotation(call.args, call.input, [&](auto turn) {
    return call.launcher(stream).aligned_rows<Warps<1>, Warps<4>>(
        NormOfEachHead<decltype(turn)>{{}, call.out, {norm}, turn, 1.0f / call.args.head_width});
  });
}

}  // namespace

bool rmsnorm_rope_in_lanes(const NormArgs& norm, const RopeArgs& args, const Operand& out,
                           const Shape& shape, Stream stream) {
  if (!norm.weight.aligned() || (norm.weight && norm.weight.dtype != norm.input.dtype))
    return false;
  if (args.head_width == shape.width) {
    const auto joined = JoinedHeads::of(args, norm.input, out, shape);
    return joined && norm.weight.shared() && of_each_head(norm, *joined, stream);
  }
  Workload work{shape.rows, shape.width};
  work.reductions = 1;
  const Launcher launch{shape, work, all_aligned(norm.input, out), stream, {norm.input}};
  return with_lane_rotation(args, norm.input, [&](auto turn) {
    return launch.aligned_rows<Warps<1>, Warps<4>>(
        NormAcrossHeads<decltype(turn)>{{}, out, {norm}, turn});
  });
}

}  // namespace normkern
