// The forward pass of every norm. `Statistics` is what tells RMSNorm from LayerNorm.
#pragma once

#include "common/engine/chunk.cuh"
#include "common/engine/grid.cuh"
#include "common/norm/features.cuh"

#ifndef NK_EARLY
#define NK_EARLY 2
#endif

namespace normkern {

// T is the type of the input and the gate, Sum that of the residual, and Parameter that of the
// weight and the bias.
template <class Statistics, class T, class Sum, class Parameter, unsigned kFeatures>
struct Norm {
  NormArgs args;

  static bool accepts(const NormArgs& args) {
    const unsigned used = (args.bias ? kBias : 0) | (args.residual ? kResidual : 0) |
                          (args.input_scale ? kInputScale : 0) | (args.gate ? kGate : 0) |
                          (args.rms ? kRmsOutput : 0);
    return (used & ~kFeatures) == 0 && holds<T>(args.input) && holds<T>(args.gate) &&
           holds<Sum>(args.residual ? args.residual : args.input) &&
           holds<Parameter>(args.weight) && holds<Parameter>(args.bias);
  }

  template <class Row, class Store>
  NORMKERN_DEVICE void operator()(Row& row, Store store) const {
    const auto input = row.template load<T>(args.input);
    const auto residual = row.template load<Sum>(only_with<kFeatures, kResidual>(args.residual));
    const auto gate = row.template load<T>(only_with<kFeatures, kGate>(args.gate));
    const auto weight = parameter(row, args.weight);
    const auto bias = parameter(row, only_with<kFeatures, kBias>(args.bias));

    const auto rows = rows_to_normalize(row, input, residual, gate);
    const auto x = [&](Slot slot) { return unpack(rows(slot)); };
    const auto statistics = Statistics::measure(row, x, args.options.eps);
    if (kFeatures & kRmsOutput && args.rms && row.is_leader() && row.exists()) {
      args.rms[row.index()] = sqrtf(statistics.variance);
    }

    store([&](Slot slot) {
      const Values centered = statistics.center(x(slot));
      const Values w = unpack(weight(slot)) + args.options.weight_offset;
      // Whether eager code would hold the value in 16 bits: not once fp32 has promoted it.
      bool narrow = args.options.stepwise && !promotes(args.weight);
      Values y = args.options.stepwise
                     ? round_if(true, centered * statistics.rstd) * round_if(narrow, w)
                     : centered * w * statistics.rstd;
      if (kFeatures & kBias && args.bias) {
        y = round_if(narrow, y) + unpack(bias(slot));
        narrow &= !promotes(args.bias);
      }
      if (kFeatures & kGate && !args.options.gate_first) {
        y = round_if(narrow, y) * gate_factor(unpack(gate(slot)), args.options);
      }
      return y;
    });
  }

 private:
  static NORMKERN_DEVICE bool promotes(const Operand& parameter) {
    return !kIs16Bit<Parameter> && parameter && parameter.dtype == DType::kFloat32;
  }

  NORMKERN_DEVICE Values round_if(bool narrow, const Values& values) const {
    return narrow ? round_to<T>(values, args.input.dtype) : values;
  }

  // With few slots the time is latency, so parameters are fetched along with the row. With many,
  // the registers are better spent on more rows.
  template <class Row>
  static NORMKERN_DEVICE auto parameter(const Row& row, const Operand& operand) {
    if constexpr (Row::kSlots * (kBitsOf<Parameter> / 16) <= NK_EARLY) {
      return row.hold(row.template read<Parameter>(operand));
    } else {
      return row.template read<Parameter>(operand);
    }
  }

  template <class Row, class Input, class Residual, class Gate>
  NORMKERN_DEVICE auto rows_to_normalize(const Row& row, const Input& input,
                                         const Residual& residual, const Gate& gate) const {
    if constexpr (kFeatures & kGate) {
      return row.hold([&](Slot slot) {
        const Values x = unpack(input(slot));
        if (!args.options.gate_first) return pack<float>(x);
        return pack<float>(x * gate_factor(unpack(gate(slot)), args.options));
      });
    } else if constexpr (kFeatures & kResidual) {
      return add_residual(row, input, residual);
    } else {
      return input;
    }
  }

  template <class Row, class Input, class Residual>
  NORMKERN_DEVICE auto add_residual(const Row& row, const Input& input,
                                    const Residual& residual) const {
    if constexpr (!Row::kStreamed && std::is_same_v<T, Sum>) {
      if (!args.residual) return input;
    }
    if (args.residual) {
      const auto scale = row.template read<Any>(only_with<kFeatures, kInputScale>(args.input_scale));
      const auto summed = row.hold([&](Slot slot) {
        Values x = unpack(input(slot));
        if (kFeatures & kInputScale && args.input_scale) {
          const bool narrow = args.options.stepwise && args.input_scale.dtype != DType::kFloat32;
          x = round_if(narrow, x * unpack(scale(slot)));
        }
        return pack<Sum>(x + unpack(residual(slot)), args.residual.dtype);
      });
      row.template write<Sum>(args.summed, summed);
      if constexpr (!Row::kStreamed) return summed;
    }
    // A streamed row reads the sum back, as it may have replaced the residual. Ragged stores
    // write a neighbouring lane's columns, hence the barrier.
    __syncwarp();
    return row.template load<Sum>(args.residual ? args.summed : args.input);
  }
};

}  // namespace normkern
