#include <cmath>

#include "common/norm/columns.cuh"
#include "groupnorm/groupnorm.h"
#include "groupnorm/silu.cuh"

namespace normkern {
namespace {

// Without its own options it has the bits of `rmsnorm`.
template <class T, class Parameter>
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
    // An infinite length would make a NaN in `divide`. The largest finite one has a factor of zero.
    const auto length_of = [&](float sum) {
      const float length = at_least(sqrtf(sum), eps);
      return at_most(options.rounds_length ? unpack(rounded({{length}})).at[0] : length, FLT_MAX);
    };
    const Floats<kPixels> length = map(length_of, squares);
    return {length, map([](float value) { return reciprocal_of_normal(value); }, length)};
  }

  // Turns chunks of the input into their results. `weight(i)` and `bias(i)` go with chunk `i`.
  // Each step takes all chunks, so that a call runs few branches and its code lies together.
  template <int kCount, int kPixels, class Weight, class Bias>
  NORMKERN_DEVICE void normalize(Chunks<T, kCount>& chunks, const Scale<kPixels>& scale,
                                 Weight weight, Bias bias) const {
    const auto step = [&](auto function) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) chunks.at[i] = function(kept_packed(chunks.at[i]), i);
    };
    const Values length = spread(scale.length), factor = spread(scale.factor);
    if (!args.options.stepwise) {
      step([&](auto x, int i) { return at_once(unpack(x), factor, weight(i), bias(i)); });
    } else {
      if (options.clamps) {
        step([&](auto x, int) { return over_length(unpack(x), length, factor); });
      } else {
        step([&](auto x, int) { return rounded(unpack(x) * factor); });
      }
      if constexpr (kIs16Bit<Parameter>) {
        if (args.weight) step([&](auto y, int i) { return y * weight(i); });
        if (args.bias) step([&](auto y, int i) { return y + bias(i); });
      } else {
        step([&](auto y, int i) { return with_parameters(unpack(y), weight(i), bias(i)); });
      }
    }
    if (options.silu) step([&](auto y, int) { return silu_of(y, args.input.dtype); });
  }

 private:
  using Parameters = Chunk<Parameter>;

  NORMKERN_DEVICE Chunk<T> rounded(const Values& values) const {
    return pack<T>(values, args.input.dtype);
  }

  NORMKERN_DEVICE Chunk<T> at_once(Values x, Values factor, Parameters w, Parameters b) const {
    if (options.clamps) factor = factor * root_of_width;
    if (args.weight) x = x * unpack(w);
    return rounded(args.bias ? multiply_add(x, factor, unpack(b)) : x * factor);
  }

  NORMKERN_DEVICE Chunk<T> over_length(const Values& x, const Values& length,
                                       const Values& factor) const {
    const auto quotient = [](auto... operands) { return divide(operands...); };
    return rounded(unpack(rounded(map(quotient, x, length, factor))) * root_of_width);
  }

  NORMKERN_DEVICE Chunk<T> with_parameters(Values y, Parameters w, Parameters b) const {
    if (args.weight) y = y * unpack(w);
    if (!args.bias) return rounded(y);
    const bool is_promoted = args.weight && args.weight.dtype == DType::kFloat32;
    return rounded((is_promoted ? y : unpack(rounded(y))) + unpack(b));
  }
};

// A tile's chunks run along the pixels, and so do those of its results.
template <class T, class Parameter>
struct ChannelsInColumns {
  static constexpr int kRegisters = kIs16Bit<Parameter> ? 80 : 128;
  ChannelNorm<T, Parameter> norm;

  NORMKERN_DEVICE void run(Column& column, ColumnTile<T>& tile) const {
    const Chunk<Parameter> weight = pack<Parameter>(tile.of_channels(norm.args.weight));
    const Chunk<Parameter> bias = pack<Parameter>(tile.of_channels(norm.args.bias));
    const Values squares = column.sum([&](Slot) {
      Values sums;
#pragma unroll
      for (int p = 0; p < kChunk; ++p) sums.at[p] = dot(tile.pixel(p), tile.pixel(p));
      return sums;
    });
    const auto scale = norm.scale_for(squares, column.inverse_width());
    norm.normalize(
        tile.channels, scale, [&](int i) { return filled_with(weight, i); },
        [&](int i) { return filled_with(bias, i); });
    tile.store_channels();
  }
};

template <class T, class Parameter>
struct ChannelsInRows : ProgramDefaults {
  static constexpr int kRegisters = kIs16Bit<Parameter> ? 64 : 128;
  static constexpr int kSm12xRegisters = 72;
  Operand out;
  ChannelNorm<T, Parameter> norm;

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
              Chunks<T, 1> chunk{x(slot)};
              norm.normalize(
                  chunk, scale, [&](int) { return weight(slot); }, [&](int) { return bias(slot); });
              return chunk.at[0];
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
  with_type(args.input.dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = [&](auto parameter) {
      using Op = ChannelsInColumns<T, decltype(parameter)>;
      run_on_columns<T>(columns, stream, Op{{args, options, root_of(columns.shape.channels)}});
    };
    holds<T>(args.weight) && holds<T>(args.bias) ? run(type) : run(float{});
  });
}

}  // namespace normkern
