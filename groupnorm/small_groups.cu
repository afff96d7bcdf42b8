// A small group of a channels-first tensor is a row, which a LayerNorm measures in registers.
#include "common/engine/launch.cuh"
#include "groupnorm/formula.cuh"
#include "layernorm/statistics.cuh"

namespace normkern {
namespace {

constexpr int kLargestSmallGroup = 32768;

template <class T>
struct SmallGroups : ProgramDefaults {
  static constexpr int kRegisters = kIs16Bit<T> ? 64 : 80;
  Operand input, out;
  GroupNormArgs args;
  float eps;
  Divisor by_groups, by_pixels;
  int group_channels;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    const unsigned index = row.index(), group = index - by_groups.divide(index) * args.groups;
    return [this, &row, source = row.template read<T>(input), to = row.span(out),
            first_channel = static_cast<int>(group) * group_channels] {
      const auto held = row.hold(source);
      const auto x = [&](Slot slot) { return unpack(held(slot)); };
      const auto statistics = MeanAndVariance::measure(row, x, eps);
      const Moments moments{statistics.mean, statistics.rstd};
      if (row.is_leader() && row.exists()) args.moments[row.index()] = moments;
      const auto result = [&](Slot slot) {
        const auto channel = [&](int i) {
          return first_channel + static_cast<int>(by_pixels.divide(slot.column + i));
        };
        const auto of_group = [&](int) { return moments; };
        return args.shape.pixels % kChunk == 0
                   ? Affine<T, 1>(args, channel, of_group).result(x(slot), args.silu)
                   : Affine<T, kChunk>(args, channel, of_group).result(x(slot), args.silu);
      };
      row.sweep([&] { row.template write<T>(to, result); });
    };
  }
};

}  // namespace

bool groupnorm_in_rows(const GroupNormArgs& args, float eps, const Planes& out, Stream stream) {
  const int64_t pixels = args.shape.pixels, size = args.group_size();
  const auto has_rows = [&](const Planes& planes) {
    return (pixels == 1 || planes.has_dense_pixels()) &&
           (args.group_channels() == 1 || planes.channel_stride == pixels);
  };
  if (size > kLargestSmallGroup || args.all_groups() > INT_MAX - kMaxThreads) return false;
  if (!has_rows(args.input) || !has_rows(out)) return false;

  const auto as_rows = [&](const Planes& planes) {
    Operand rows{planes.data, static_cast<int>(size), planes.dtype};
    rows.stride = args.group_channels() * planes.channel_stride * rows.element_bytes();
    rows.jumps[0] = planes.outer_strides[0] * rows.element_bytes() - args.groups * rows.stride;
    return rows;
  };
  const Operand from = as_rows(args.input), to = as_rows(out);
  const Shape shape{args.all_groups(), from.width, {static_cast<uint32_t>(args.groups)}};
  Workload work{shape.rows, shape.width};
  work.reductions = MeanAndVariance::kReductions;
  const Launcher launch{shape, work, all_aligned(from, to), stream, {from}};
  return with_type(from.dtype, [&](auto type) {
    using T = decltype(type);
    const SmallGroups<T> program{
        {}, from, to, args, eps, Divisor(args.groups), Divisor(pixels), args.group_channels()};
    return launch.aligned_rows<Flexible<1>, Bulk<T>>(program) ||
           launch.ragged_rows<Flexible<2, 128>>(program) || launch.streamed_rows(program);
  });
}

}  // namespace normkern
