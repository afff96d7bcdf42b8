// The backward pass of every norm: one read of the rows and their gradient gives the gradients of
// rows and gate, and partial sums for those of weight and bias.
#pragma once

#include "common/engine/column_sums.cuh"
#include "common/norm/features.cuh"

namespace normkern {

// Where the sums for weight and bias gather. The host sizes it once the plan is known.
struct ParameterSums {
  const Stream& stream;
  int width;
  ColumnTotal weight, bias;
  int rows = 0;

  void allocate(const Plan& plan) {
    rows = plan.row_groups;
    for (ColumnTotal* total : {&weight, &bias}) {
      if (total->result)
        total->partial.data = stream.borrow<float>(PartialSums::floats(rows, width));
    }
  }
};

// The incoming gradient as it lies in memory. An op that is fused after the norm replaces this with
// its own backward pass: `load` is called one row ahead, and `finish` gives the source.
struct StoredGradient {
  template <class Grad, class Row>
  NORMKERN_DEVICE auto load(const Row& row, const Operand& grad) const {
    return row.template load<Grad>(grad);
  }

  template <class Row, class Loaded>
  NORMKERN_DEVICE const Loaded& finish(const Row&, const Loaded& loaded) const {
    return loaded;
  }
};

// T is the type of the rows and the gate, and Grad that of the incoming gradient.
template <class Statistics, class T, class Grad, unsigned kFeatures,
          class Incoming = StoredGradient>
struct NormBackward {
  // With four slots, the sums and the next row need all the registers that a thread can have.
  static constexpr int kRegisters = 255;
  static constexpr int kSm12xRegisters =
      std::is_same_v<T, Any> && Statistics::kUsuallyBiased ? 255 : 0;

  template <class Row>
  static constexpr int kStagingBytes = ColumnSums<Row>::kStagingBytes;

  NormBackwardArgs args;
  ParameterSums* sums_on_host = nullptr;
  PartialSums weight_partial = {}, bias_partial = {};
  Incoming incoming = {};
  const typename Statistics::Gradient* measured = nullptr;  // For each row, with kMeasured.

  static bool accepts(const NormBackwardArgs& args) {
    const bool reads_bias = args.grad_bias || (args.gate && args.bias);
    const bool has_residual = args.grad_summed || args.grad_copy;
    return (kFeatures & kBias || !reads_bias) && (kFeatures & kResidual || !has_residual) &&
           holds<T>(args.rows) && holds<T>(args.gate) && holds<Grad>(args.grad) &&
           holds<Grad>(args.grad_copy);
  }

  void prepare(const Plan& plan) {
    sums_on_host->allocate(plan);
    weight_partial = sums_on_host->weight.partial;
    bias_partial = sums_on_host->bias.partial;
  }

  template <class Row>
  NORMKERN_DEVICE auto open(Row& row) const {
    return [this, &row] {
      ColumnSums<Row> weight_sums(row, weight_partial);
      ColumnSums<Row> bias_sums(row, kFeatures & kBias ? bias_partial : PartialSums{});
      each_row(row, [&](const auto& inputs, const auto& w) {
        differentiate(row, inputs, w, weight_sums, bias_sums);
      });
      weight_sums.finish();
      bias_sums.finish();
    };
  }

 private:
  template <class Rows, class Grads>
  struct Inputs {
    Rows rows, gate;
    Grads grad;
  };

  template <class Row>
  NORMKERN_DEVICE auto load(const Row& row) const {
    auto rows = row.template load<T>(args.rows);
    auto gate = row.template load<T>(only_with<kFeatures, kGate>(args.gate));
    auto grad = incoming.template load<Grad>(row, args.grad);
    return Inputs<decltype(rows), decltype(grad)>{rows, gate, grad};
  }

  template <class Row>
  NORMKERN_DEVICE auto weights(const Row& row) const {
    // All are loaded before any is converted, or each slot would wait for the one before.
    return row.hold([this, weight = row.template load<Any>(args.weight)](Slot slot) {
      return unpack(weight(slot)) + args.options.weight_offset;
    });
  }

  template <class Row, class Function>
  NORMKERN_DEVICE void each_row(Row& row, Function function) const {
    if constexpr (!std::is_same_v<typename Row::Access, Aligned> || kFeatures & kMeasured ||
                  kIsSm12x) {
      // Ragged rows are bound by their instructions, and measured ones have no barrier, so
      // registers are better spent on more warps. On sm_12x a second row would spill, and a
      // multiprocessor has less than half the bandwidth to use up.
      auto w = weights(row);
      while (row.block_has_rows()) {
        row.look_ahead();
        function(load(row), w);
        row.advance();
        if (!args.weight.shared()) w = weights(row);
      }
    } else {
      // There are too few warps to cover the latency of DRAM by taking turns. So each loads its
      // next row before it works on this one.
      auto inputs = load(row);
      auto w = weights(row);
      while (row.block_has_rows()) {
        row.look_ahead();  // The first time, this repeats what came before the wait.
        Row next = row;
        next.advance();
        const auto next_inputs = load(next);
        function(inputs, w);
        row.advance();
        inputs = next_inputs;
        if (!args.weight.shared()) w = weights(row);
      }
    }
  }

  template <class Row, class Rows, class Grads>
  NORMKERN_DEVICE auto measure(Row& row, const Rows& x, const Grads& g) const {
    if constexpr (kFeatures & kMeasured) {
      return measured[row.index()];
    } else {
      return Statistics::Gradient::measure(row, x, g, args.options.eps);
    }
  }

  template <class Row, class Loaded, class Weights, class Sums>
  NORMKERN_DEVICE void differentiate(Row& row, const Loaded& in, const Weights& w,
                                     Sums& weight_sums, Sums& bias_sums) const {
    const NormOptions& options = args.options;
    const bool gate_before = kFeatures & kGate && options.gate_first;
    const bool gate_after = kFeatures & kGate && !options.gate_first;
    const auto grad_summed =
        row.template load<T>(only_with<kFeatures, kResidual>(args.grad_summed));
    const auto& grad = incoming.finish(row, in.grad);

    const auto factor = row.hold([&](Slot slot) {
      return kFeatures & kGate ? gate_factor(unpack(in.gate(slot)), options) : Values{};
    });
    const auto x = row.hold([&](Slot slot) {
      return gate_before ? unpack(in.rows(slot)) * factor(slot) : unpack(in.rows(slot));
    });
    const auto g = row.hold([&](Slot slot) {
      return gate_after ? unpack(grad(slot)) * factor(slot) : unpack(grad(slot));
    });
    const auto gradient = measure(row, x, [&](Slot slot) { return g(slot) * w(slot); });

    const auto n = row.hold([&](Slot s) { return gradient.statistics.normalized(x(s)); });
    weight_sums.add([&](Slot s, const Values& sums) { return multiply_add(g(s), n(s), sums); });
    bias_sums.add([&](Slot s, const Values& sums) { return sums + g(s); });

    // Adding zero stops the compiler from keeping the products from `measure` in registers.
    auto of_rows =
        row.hold([&](Slot s) { return gradient(multiply_add(g(s), w(s), Values{}), n(s)); });
    if (kFeatures & kGate && args.grad_gate) {
      const auto bias = row.template read<Any>(args.bias);
      row.template writer<T>(args.grad_gate)([&](Slot s) {
        const Values b = kFeatures & kBias ? unpack(bias(s)) : Values{};
        const Values of_factor = gate_before ? of_rows(s) * unpack(in.rows(s))
                                             : unpack(grad(s)) * multiply_add(n(s), w(s), b);
        return of_factor * gate_slope(unpack(in.gate(s)), options);
      });
    }
    if (gate_before) of_rows = row.hold([&](Slot s) { return of_rows(s) * factor(s); });
    if (kFeatures & kResidual && args.grad_summed) {
      of_rows = row.hold([&](Slot s) { return of_rows(s) + unpack(grad_summed(s)); });
    }
    row.template writer<T>(args.grad_rows)(of_rows);
    if (kFeatures & kResidual && args.grad_copy) {
      row.template writer<Grad>(args.grad_copy)(of_rows);
    }
  }
};

}  // namespace normkern
