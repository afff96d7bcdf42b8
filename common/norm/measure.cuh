// The first step of a backward pass whose rows are too wide to keep: it streams along each row, and
// saves what the gradient needs to know of the whole of it.
#pragma once

#include "common/norm/features.cuh"
#include "common/norm/tilings.cuh"

namespace normkern {

// T is the type of every operand.
template <class Statistics, class T, unsigned kFeatures>
struct MeasureRows : ProgramDefaults {
  using Gradient = typename Statistics::Gradient;

  NormBackwardArgs args;
  Gradient* measured;

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return [this, &row, rows = row.template read<T>(args.rows),
            grad = row.template read<T>(args.grad), weight = row.template read<T>(args.weight),
            gate = row.template read<T>(only_with<kFeatures, kGate>(args.gate))] {
      const NormOptions& options = args.options;
      const auto gated_if = [&](bool condition, Slot slot, const Values& values) {
        if (!(kFeatures & kGate && condition)) return values;
        return values * gate_factor(unpack(gate(slot)), options);
      };
      const auto x = [&](Slot s) { return gated_if(options.gate_first, s, unpack(rows(s))); };
      const auto g = [&](Slot s) {
        const Values w = unpack(weight(s)) + options.weight_offset;
        return gated_if(!options.gate_first, s, unpack(grad(s))) * w;
      };
      const Gradient gradient = Gradient::measure(row, x, g, options.eps);
      if (row.is_leader() && row.exists()) measured[row.index()] = gradient;
    };
  }
};

template <class Statistics, Feature kForm>
auto* measure_rows(const NormBackwardArgs& args, Launcher launch) {
  auto* const measured = launch.stream.borrow<typename Statistics::Gradient>(launch.shape.rows);
  launch.work.persistent = false;
  const auto try_typed = [&](auto type) {
    using T = decltype(type);
    if constexpr (kForm == kGate) {
      return false;
    } else {
      const MeasureRows<Statistics, T, kForm> program{{}, args, measured};
      return holds<T>(args.grad) && holds<T>(args.weight) &&
             launch.streamed<Aligned, Endless<T>>(program);
    }
  };
  with_type(args.rows.dtype, try_typed) ||
      launch.streamed_rows(MeasureRows<Statistics, Any, kForm>{{}, args, measured});
  return measured;
}

}  // namespace normkern
