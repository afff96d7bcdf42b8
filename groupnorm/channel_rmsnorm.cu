#include <cmath>

#include "common/activations.cuh"
#include "common/norm/columns.cuh"
#include "groupnorm/groupnorm.h"

namespace normkern {
namespace {

// Without its own options it has the bits of `rmsnorm`.
template <class T>
struct ChannelNorm {
  NormArgs args;
  ChannelOptions options;
  float root_of_width;

  // Of one pixel, or of each of eight.
  template <int kPixels>
  struct Scale {
    Floats<kPixels> length, factor;
  };

  template <int kPixels>
  NORMKERN_DEVICE Scale<kPixels> scale_for(const Floats<kPixels>& squares,
                                           float inverse_width) const {
    const float eps = args.options.eps;
    if (!options.clamps) {
      return {{}, map([&](float sum) { return rsqrtf(fmaf(sum, inverse_width, eps)); }, squares)};
    }
    const auto length_of = [&](float sum) {
      const float length = at_least(sqrtf(sum), eps);
      return options.rounds_length ? rounded({{length}}).at[0] : length;
    };
    const Floats<kPixels> length = map(length_of, squares);
    return {length, map([](float value) { return __frcp_rn(value); }, length)};
  }

  template <int kPixels>
  NORMKERN_DEVICE Values result(const Values& x, const Scale<kPixels>& scale, const Values& w,
                                const Values& b) const {
    const Values length = spread(scale.length), factor = spread(scale.factor);
    const Values y =
        args.options.stepwise ? stepwise(x, length, factor, w, b) : at_once(x, factor, w, b);
    return options.silu ? activate(Silu{}, rounded(y)) : y;
  }

  // A tile's chunks run along the pixels, and so do those of its results.
  NORMKERN_DEVICE void run(Column& column, const ColumnTile<T>& tile) const {
    const Values squares = column.sum([&](Slot) {
      Values sums;
#pragma unroll
      for (int p = 0; p < kChunk; ++p) sums.at[p] = dot(tile.pixel(p), tile.pixel(p));
      return sums;
    });
    const auto scale = scale_for(squares, column.inverse_width());
    // Unrolled, the formula would not fit the instruction cache. So the channels move up instead.
    Chunks<T, kChunk> x = tile.channels;
    Values w = tile.weight, b = tile.bias;
#pragma unroll 1
    for (int start = 0; start < kChunk; start += 2) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Values y =
            result(unpack(x.at[i]), scale, spread(Floats<1>{w.at[i]}), spread(Floats<1>{b.at[i]}));
        tile.store_channel(start + i, pack<T>(y));
      }
#pragma unroll
      for (int i = 0; i + 2 < kChunk; ++i) {
        x.at[i] = x.at[i + 2];
        w.at[i] = w.at[i + 2];
        b.at[i] = b.at[i + 2];
      }
    }
  }

 private:
  NORMKERN_DEVICE Values rounded(const Values& values) const {
    return round_to<T>(values, args.input.dtype);
  }

  NORMKERN_DEVICE Values at_once(Values x, Values factor, const Values& w, const Values& b) const {
    if (options.clamps) factor = factor * root_of_width;
    if (args.weight) x = x * w;
    return args.bias ? multiply_add(x, factor, b) : x * factor;
  }

  NORMKERN_DEVICE Values stepwise(const Values& x, const Values& length, const Values& factor,
                                  const Values& w, const Values& b) const {
    Values y = x * factor;
    if (options.clamps) {
      // One step of Newton's makes it the quotient. fminf drops the NaN of an infinite length.
      const auto refined = [](float value, float quotient, float divisor, float reciprocal) {
        return fmaf(fminf(fmaf(-divisor, quotient, value), FLT_MAX), reciprocal, quotient);
      };
      y = rounded(map(refined, x, y, length, factor)) * root_of_width;
    }
    if (args.weight) y = rounded(y) * w;
    if (!args.bias) return y;
    const bool is_promoted = args.weight && args.weight.dtype == DType::kFloat32;
    return (is_promoted ? y : rounded(y)) + b;
  }
};

template <class T, class Parameter>
struct ChannelsInRows : ProgramDefaults {
  static constexpr int kRegisters = kIs16Bit<Parameter> ? 64 : 128;
  static constexpr int kSm12xRegisters = 72;
  Operand out;
  ChannelNorm<T> norm;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return
        [this, &row, input = row.template read<T>(norm.args.input),
         weight = row.template read<Parameter>(norm.args.weight),
         bias = row.template read<Parameter>(norm.args.bias), write = row.template writer<T>(out)] {
          const auto x = row.hold(input);
          const auto squares = row.sum([&](Slot slot) {
            const Values values = unpack(x(slot));
            return Floats<1>{dot(values, values)};
          });
          const auto scale = norm.scale_for(squares, row.inverse_width());
          row.sweep([&] {
            write([&](Slot slot) {
              return norm.result(unpack(x(slot)), scale, unpack(weight(slot)), unpack(bias(slot)));
            });
          });
        };
  }
};

float root_of(int width) { return std::sqrt(static_cast<double>(width)); }

}  // namespace

void channel_rmsnorm(const NormArgs& args, const ChannelOptions& options, const Operand& out,
                     const Shape& shape, Stream stream) {
  Workload work{shape.rows, shape.width};
  work.reductions = 1;
  const bool aligned = all_aligned(args.input, args.weight, args.bias, out);
  const Launcher launch{shape, work, aligned, stream, {args.input}};
  const auto program = [&](auto type, auto parameter) {
    using Program = ChannelsInRows<decltype(type), decltype(parameter)>;
    return Program{{}, out, {args, options, root_of(shape.width)}};
  };
  with_type(args.input.dtype,
            [&](auto type) {
              using T = decltype(type);
              return (holds<T>(args.weight) && holds<T>(args.bias) &&
                      launch.aligned_rows<Lanes<2>, Lanes<3>, Bulk<T>>(program(type, type))) ||
                     launch.ragged_rows<Flexible<2>>(program(type, Any{}));
            }) ||
      launch.streamed_rows(program(Any{}, Any{}));
}

void channel_rmsnorm_columns(const NormArgs& args, const ChannelOptions& options,
                             const Columns& columns, Stream stream) {
  run_on_columns(columns, stream, [&](auto type) {
    return ChannelNorm<decltype(type)>{args, options, root_of(columns.shape.channels)};
  });
}

}  // namespace normkern
