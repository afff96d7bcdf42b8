// LayerNorm's statistics: n = (x - mean(x)) * rstd, with rstd = 1 / sqrt(var(x) + eps).
//
// A first pass estimates the mean. The second sums the deviations from that estimate as well as
// their squares, and so finds its rounding error. The result is accurate however far the mean
// lies from zero, and a constant row gives exact zeros.
#pragma once

#include "common/engine/grid.cuh"
#include "common/engine/values.cuh"

namespace normkern {

struct MeanAndVariance {
  static constexpr bool kUsuallyBiased = true;

  float estimate;
  float correction;  // Kept apart, as adding it to the estimate would round it away.
  float variance;    // With eps.
  float rstd;

  NORMKERN_DEVICE Values center(const Values& x) const { return x - estimate - correction; }

  template <class Row, class Source>
  static NORMKERN_DEVICE MeanAndVariance measure(Row& row, Source x, float eps) {
    const float estimate = estimate_mean(row, x);
    const auto totals = row.sum([&](Slot slot) {
      const Values deviation = row.trim(x(slot) - estimate, slot);
      return Floats<2>{sum(deviation), dot(deviation, deviation)};
    });
    return from_deviations(row, estimate, totals.at[0], totals.at[1], eps);
  }

  struct Gradient;

 private:
  template <class Row, class Source>
  static NORMKERN_DEVICE float estimate_mean(Row& row, Source x) {
    const auto totals = row.sum([&](Slot slot) { return Floats<1>{sum(x(slot))}; });
    return __fmul_rn(totals.at[0], row.inverse_width());
  }

  template <class Row>
  static NORMKERN_DEVICE MeanAndVariance from_deviations(const Row& row, float estimate, float total,
                                                         float squares, float eps) {
    const float correction = divide(total, row.width(), row.inverse_width());
    const float spread = fmaf(-correction, correction, __fmul_rn(squares, row.inverse_width()));
    const float variance = __fadd_rn(at_least(spread, 0.0f), eps);
    return {estimate, correction, variance, rsqrtf(variance)};
  }
};

// Turns g, the gradient of n, into that of x: (g - mean(g) - n * mean(g * n)) * rstd.
struct MeanAndVariance::Gradient {
  MeanAndVariance statistics;
  float mean;
  float along_n;

  NORMKERN_DEVICE Values operator()(const Values& g, const Values& n) const {
    return multiply_add(n, -along_n, g - mean) * statistics.rstd;
  }

  template <class Row, class Source, class Incoming>
  static NORMKERN_DEVICE Gradient measure(Row& row, Source x, Incoming g, float eps) {
    const float estimate = estimate_mean(row, x);
    const auto totals = row.sum([&](Slot slot) {
      const Values deviation = row.trim(x(slot) - estimate, slot), incoming = g(slot);
      return Floats<4>{sum(deviation), dot(deviation, deviation), sum(incoming),
                       dot(deviation, incoming)};
    });
    const auto statistics = from_deviations(row, estimate, totals.at[0], totals.at[1], eps);
    const float along_centered = fmaf(-statistics.correction, totals.at[2], totals.at[3]);
    return {statistics, divide(totals.at[2], row.width(), row.inverse_width()),
            along_centered * row.inverse_width() * statistics.rstd};
  }
};

}  // namespace normkern
