#include <cmath>

#include "common/activations.cuh"
#include "common/norm/columns.cuh"
#include "groupnorm/groupnorm.h"

namespace normkern {
namespace {

// It has the methods of `Norm`. Without its own options it has that one's bits too.
template <class T, class Parameter>
struct ChannelNorm {
  NormArgs args;
  ChannelOptions options;
  float root_of_width;

  template <class Row, class Rows, class Weight, class Bias, class Store>
  NORMKERN_DEVICE void normalize(Row& row, const Rows& rows, const Rows& /*gate*/,
                                 const Weight& weight, const Bias& bias, Store store) const {
    const float squares = row.sum([&](Slot slot) {
                               const Values x = unpack(rows(slot));
                               return Floats<1>{dot(x, x)};
                             })
                              .at[0];
    float length = 0.0f, factor;
    if (options.clamps) {
      length = at_least(sqrtf(squares), args.options.eps);
      if (options.rounds_length) length = rounded({{length}}).at[0];
      factor = __frcp_rn(length);
    } else {
      factor = rsqrtf(fmaf(squares, row.inverse_width(), args.options.eps));
    }
    store([&](Slot slot) {
      const Values x = unpack(rows(slot)), w = unpack(weight(slot)), b = unpack(bias(slot));
      const Values y =
          args.options.stepwise ? stepwise(x, length, factor, w, b) : at_once(x, factor, w, b);
      return options.silu ? activate(Silu{}, rounded(y)) : y;
    });
  }

 private:
  NORMKERN_DEVICE Values rounded(const Values& values) const {
    return round_to<T>(values, args.input.dtype);
  }

  NORMKERN_DEVICE Values at_once(Values x, float factor, const Values& w, const Values& b) const {
    if (options.clamps) factor = __fmul_rn(factor, root_of_width);
    if (args.weight) x = x * w;
    return args.bias ? multiply_add(x, factor, b) : x * factor;
  }

  NORMKERN_DEVICE Values stepwise(const Values& x, float length, float factor, const Values& w,
                                  const Values& b) const {
    Values y = x * factor;
    if (options.clamps) {
      // One step of Newton's makes it the quotient. fminf drops the NaN of an infinite length.
      const auto refined = [&](float value, float quotient) {
        return fmaf(fminf(fmaf(-length, quotient, value), FLT_MAX), factor, quotient);
      };
      y = rounded(map(refined, x, y)) * root_of_width;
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
  Operand out;
  ChannelNorm<T, Parameter> norm;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return
        [this, &row, input = row.template read<T>(norm.args.input),
         weight = row.template read<Parameter>(norm.args.weight),
         bias = row.template read<Parameter>(norm.args.bias), write = row.template writer<T>(out)] {
          const auto x = row.hold(input);
          norm.normalize(row, x, x, weight, bias, [&](auto y) { row.sweep([&] { write(y); }); });
        };
  }
};

float root_of(int width) { return std::sqrt(static_cast<double>(width)); }

}  // namespace

void channel_rmsnorm(const NormArgs& args, const ChannelOptions& options, const Operand& out,
                     const Shape& shape, Stream stream) {
  Workload work{shape.rows, shape.width};
  work.reduces = true;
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
    return ChannelNorm<decltype(type), Any>{args, options, root_of(columns.shape.channels)};
  });
}

}  // namespace normkern
