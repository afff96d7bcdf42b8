// The backward pass of every norm: one read of the rows and their gradient gives the gradients of
// rows and gate, and partial sums for those of weight and bias.
#pragma once

#include "common/engine/column_sums.cuh"
#include "common/norm/features.cuh"

#ifndef NK_BWD_THREADS
#define NK_BWD_THREADS 512
#endif
#ifndef NK_AHEAD
#define NK_AHEAD 1
#endif

namespace normkern {

// Where the sums for weight and bias gather. The host sizes it once the plan is known.
struct ParameterSums {
  const Workspace& workspace;
  int width;
  ColumnTotal weight, bias;
  int groups = 0;

  void allocate(const Plan& plan) {
    groups = plan.row_groups;
    for (ColumnTotal* total : {&weight, &bias}) {
      if (total->result) total->partial.data = workspace(PartialSums::floats(groups, width));
    }
  }
};

// T is the type of the rows and the gate, and Grad that of the incoming gradient.
template <class Statistics, class T, class Grad, unsigned kFeatures>
struct NormBackward {
  // The sums take registers, so a block has fewer threads than a forward one.
  static constexpr int kThreads = NK_BWD_THREADS;

  NormBackwardArgs args;
  ParameterSums* sums_on_host;
  PartialSums weight_partial = {}, bias_partial = {};

  static bool accepts(const NormBackwardArgs& args) {
    const unsigned used = (args.grad_bias ? kBias : 0) | (args.gate ? kGate : 0) |
                          (args.grad_summed || args.grad_copy ? kResidual : 0);
    return (used & ~kFeatures) == 0 && holds<T>(args.rows) && holds<T>(args.gate) &&
           holds<Grad>(args.grad) && holds<Grad>(args.grad_copy);
  }

  void prepare(const Plan& plan) {
    sums_on_host->allocate(plan);
    weight_partial = sums_on_host->weight.partial;
    bias_partial = sums_on_host->bias.partial;
  }

  template <class Row>
  NORMKERN_DEVICE void operator()(Row& row) const {
    ColumnSums<Row, kThreads> weight_sums(row, weight_partial);
    ColumnSums<Row, kThreads> bias_sums(row, kFeatures & kBias ? bias_partial : PartialSums{});
    do {
      one_row(row, weight_sums, bias_sums);
    } while (row.advance());
    weight_sums.finish();
    bias_sums.finish();
  }

 private:
  template <class Row, class Sums>
  NORMKERN_DEVICE void one_row(Row& row, Sums& weight_sums, Sums& bias_sums) const {
    const NormOptions& options = args.options;
    const bool gate_before = kFeatures & kGate && options.gate_first;
    const bool gate_after = kFeatures & kGate && !options.gate_first;

    const auto rows = row.template load<T>(args.rows);
    const auto grad = row.template load<Grad>(args.grad);
    const auto gate = row.template load<T>(only_with<kFeatures, kGate>(args.gate));
    const auto grad_summed = row.template load<T>(only_with<kFeatures, kResidual>(args.grad_summed));
    const auto weight = row.template read<Any>(args.weight);
    prefetch_next(row);

    const auto factor = row.hold([&](Slot slot) {
      return kFeatures & kGate ? gate_factor(unpack(gate(slot)), options) : Values{};
    });
    const auto weighted = [&](const Values& values, Slot slot) {
      return values * (unpack(weight(slot)) + options.weight_offset);
    };
    const auto x = [&](Slot slot) {
      return gate_before ? unpack(rows(slot)) * factor(slot) : unpack(rows(slot));
    };
    const auto of_affine = [&](Slot slot) {
      return gate_after ? unpack(grad(slot)) * factor(slot) : unpack(grad(slot));
    };
    const auto of_n = row.hold([&](Slot slot) { return weighted(of_affine(slot), slot); });

    const auto gradient = Statistics::Gradient::measure(row, x, of_n, options.eps);
    const auto n = [&](Slot slot) {
      return gradient.statistics.center(x(slot)) * gradient.statistics.rstd;
    };
    const auto of_x = [&](Slot slot) { return gradient(of_n(slot), n(slot)); };
    const auto of_rows = [&](Slot slot) {
      if (gate_before) return of_x(slot) * factor(slot);
      return kFeatures & kResidual ? of_x(slot) + unpack(grad_summed(slot)) : of_x(slot);
    };

    write<T>(row, args.grad_rows, of_rows);
    if constexpr (kFeatures & kResidual) write<Grad>(row, args.grad_copy, of_rows);
    if constexpr (kFeatures & kGate) {
      const auto bias = row.template read<Any>(args.bias);
      write<T>(row, args.grad_gate, [&](Slot slot) {
        const Values of_factor =
            gate_before ? of_x(slot) * unpack(rows(slot))
                        : unpack(grad(slot)) * (weighted(n(slot), slot) + unpack(bias(slot)));
        return of_factor * gate_slope(unpack(gate(slot)), options);
      });
    }
    if (weight_sums.wanted() && row.exists()) {
      row.each([&](Slot slot) { weight_sums.add(slot, of_affine(slot) * n(slot)); });
    }
    if (bias_sums.wanted() && row.exists()) {
      row.each([&](Slot slot) { bias_sums.add(slot, of_affine(slot)); });
    }
  }

  // Few warps fit beside the sums, too few to cover the latency of DRAM by taking turns.
  template <class Row>
  NORMKERN_DEVICE void prefetch_next(const Row& row) const {
    if constexpr (!Row::kStreamed && NK_AHEAD > 0) {
      Row next = row;
      for (int i = 0; i < NK_AHEAD; ++i) next.advance();
      next.prefetch(args.rows);
      next.prefetch(args.grad);
      next.prefetch(only_with<kFeatures, kGate>(args.gate));
      next.prefetch(only_with<kFeatures, kResidual>(args.grad_summed));
    }
  }

  template <class Out, class Row, class Source>
  static NORMKERN_DEVICE void write(const Row& row, const Operand& out, Source values) {
    if (out) row.template write<Out>(out, [&](Slot slot) { return pack<Out>(values(slot)); });
  }
};

}  // namespace normkern
