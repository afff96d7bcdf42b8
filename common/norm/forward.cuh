// The forward pass of every norm. `Statistics` is what tells RMSNorm from LayerNorm.
#pragma once

#include "common/engine/row.cuh"
#include "common/norm/features.cuh"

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

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    const Operand bias_operand = only_with<kFeatures, kBias>(args.bias);
    // Parameters are seldom in L2, and all the first blocks would wait for them.
    if (row.index() == 0) {
      row.prefetch(args.weight);
      row.prefetch(bias_operand);
    }
    return [this, &row, input = row.template read<T>(args.input),
            residual = row.template read<Sum>(only_with<kFeatures, kResidual>(args.residual)),
            gate = row.template read<T>(only_with<kFeatures, kGate>(args.gate)),
            weight = row.template read<Parameter>(args.weight),
            bias = row.template read<Parameter>(bias_operand)](auto store) {
      const auto held_input = row.hold(input);
      const auto held_residual = row.hold(residual);
      const auto held_gate = row.hold(gate);
      const auto early_weight = hold_if<kEarly<Row>>(row, weight);
      const auto early_bias = hold_if<kEarly<Row>>(row, bias);
      row.template fence<1>();
      const auto rows = rows_to_normalize(row, held_input, held_residual, held_gate);
      // By now a short share of a row has room for the weight, which then overlaps the reduction.
      const auto held_weight = hold_if<Row::kSlots <= 2>(row, early_weight);
      normalize(row, rows, held_gate, held_weight, early_bias, store);
    };
  }

  // Calls `store` with the source of the result.
  template <class Row, class Rows, class Gate, class Weight, class Bias, class Store>
  NORMKERN_DEVICE void normalize(Row& row, const Rows& rows, const Gate& gate, const Weight& weight,
                                 const Bias& bias, Store store) const {
    const NormOptions& options = args.options;
    const auto x = [&](Slot slot) { return unpack(rows(slot)); };
    const auto statistics = Statistics::measure(row, x, options.eps);
    if constexpr (kFeatures & kRmsOutput) {
      if (args.rms && row.is_leader() && row.exists()) {
        args.rms[row.index()] = sqrtf(statistics.variance);
      }
    }

    const bool biased = kFeatures & kBias && args.bias;
    const auto result = [&](Slot slot, bool stepwise, bool has_offset, bool biased) {
      const auto raw_weight = weight(slot);
      const auto raw_bias = bias(slot);
      Values y, w = unpack(raw_weight);
      // Whether eager code would hold the value in 16 bits: not once fp32 has promoted it.
      bool narrow = stepwise && !promotes(args.weight);
      if (has_offset) w = round_if(narrow, w + options.weight_offset);
      if (stepwise) {
        y = round_if(true, statistics.normalized(x(slot))) * w;
        if (biased) y = round_if(narrow, y) + unpack(raw_bias);
        narrow &= !promotes(args.bias);
      } else {
        y = biased ? statistics.affine(x(slot), w, unpack(raw_bias))
                   : statistics.scaled(x(slot), w);
      }
      if (kFeatures & kGate && !options.gate_first) {
        y = round_if(narrow, y) * gate_factor(unpack(gate(slot)), options);
      }
      return y;
    };
    const auto as_asked = [&](Slot slot) {
      return result(slot, options.stepwise, options.has_offset, biased);
    };

    if constexpr (kFeatures & kShortcut) {
      constexpr bool kBiased = kFeatures & kBias;
      store(row.either(
          !options.stepwise && !options.has_offset && biased == kBiased,
          [&](Slot slot) { return pack<T>(result(slot, false, false, kBiased)); },
          [&](Slot slot) { return pack<T>(as_asked(slot)); }));
    } else {
      store(as_asked);
    }
  }

 private:
  // Loading parameters along with the row hides their latency, unless they crowd it out of the
  // registers. Then they are read as they are needed, mostly from L1.
  template <class Row>
  static constexpr bool kEarly =
      Row::kSlots * sizeof(Chunk<Parameter>) * (kFeatures & kBias ? 2 : 1) <= 64;

  template <bool kHolds, class Row, class Source>
  static NORMKERN_DEVICE auto hold_if(const Row& row, Source source) {
    if constexpr (kHolds) {
      return row.hold(source);
    } else {
      return source;
    }
  }

  template <class Row, class Input, class Residual>
  NORMKERN_DEVICE auto rows_to_normalize(Row& row, const Input& input, const Residual& residual,
                                         const Input& gate) const {
    if constexpr (kFeatures & kGate) {
      return row.hold([&](Slot slot) {
        const Values x = unpack(input(slot));
        if (!args.options.gate_first) return pack<float>(x);
        return pack<float>(x * gate_factor(unpack(gate(slot)), args.options));
      });
    } else if constexpr (!(kFeatures & kResidual)) {
      return input;
    } else if constexpr (Row::kStreamed) {
      // Later passes read the sum back, as it may have replaced the residual. A ragged store
      // writes the columns of other lanes, hence the barrier.
      if (args.residual) add_residual(row, input, residual);
      __syncwarp();
      return row.template read<Sum>(args.residual ? args.summed : args.input);
    } else {
      if (args.residual) return add_residual(row, input, residual);
      return row.hold([&](Slot slot) { return pack<Sum>(input(slot)); });
    }
  }

  // Writes the sum and returns it.
  template <class Row, class Input, class Residual>
  NORMKERN_DEVICE auto add_residual(Row& row, const Input& input, const Residual& residual) const {
    const auto scale = row.template read<Any>(only_with<kFeatures, kInputScale>(args.input_scale));
    const auto summed = row.hold([this, input, residual, scale](Slot slot) {
      Values x = unpack(input(slot));
      if (kFeatures & kInputScale && args.input_scale) {
        const bool narrow = args.options.stepwise && args.input_scale.dtype != DType::kFloat32;
        x = round_if(narrow, x * unpack(scale(slot)));
      }
      return pack<Sum>(x + unpack(residual(slot)), args.residual.dtype);
    });
    row.sweep([&] { row.template writer<Sum>(args.summed)(summed); });
    return summed;
  }

  static NORMKERN_DEVICE bool promotes(const Operand& parameter) {
    return !kIs16Bit<Parameter> && parameter && parameter.dtype == DType::kFloat32;
  }

  NORMKERN_DEVICE Values round_if(bool narrow, const Values& values) const {
    return narrow ? round_to<T>(values, args.input.dtype) : values;
  }
};

}  // namespace normkern
