// LayerNorm's statistics: n = (x - mean(x)) * rstd, with rstd = 1 / sqrt(var(x) + eps).
//
// The variance is mean(d²) - mean(d)², for d = x - pivot. That is accurate while the pivot lies
// within a standard deviation of the mean, as zero does for most rows. Any other row is measured
// again about the mean that the first pass found, so a constant row gives exact zeros.
#pragma once

#include <cfloat>

#include "common/engine/grid.cuh"
#include "common/engine/values.cuh"

namespace normkern {

struct MeanAndVariance {
  static constexpr bool kUsuallyBiased = true;
  static constexpr int kReductions = 2;

  float mean;
  float remainder;  // What rounding the mean to fp32 left out.
  float variance;   // With eps.
  float rstd;

  NORMKERN_DEVICE Values normalized(const Values& x) const {
    const float shift = __fmul_rn(-remainder, rstd);
    return map([&](float deviation) { return fmaf(deviation, rstd, shift); }, x - mean);
  }

  NORMKERN_DEVICE Values scaled(const Values& x, const Values& w) const {
    return normalized(x) * w;
  }

  NORMKERN_DEVICE Values affine(const Values& x, const Values& w, const Values& bias) const {
    return multiply_add(normalized(x), w, bias);
  }

  template <class Row, class Source>
  static NORMKERN_DEVICE MeanAndVariance measure(Row& row, Source x, float eps) {
    Floats<2> totals;
    return about_a_near_pivot(row, x, eps, totals,
                              [](const Values& d, Slot) { return Floats<2>{sum(d), dot(d, d)}; });
  }

  struct Gradient;

 private:
  // `terms(d, slot)` starts with the sum of d and that of its squares.
  template <class Row, class Source, class Totals, class Terms>
  static NORMKERN_DEVICE MeanAndVariance about_a_near_pivot(Row& row, Source x, float eps,
                                                            Totals& totals, Terms terms) {
    float pivot = 0.0f, excess, spread;
    const auto take_moments = [&] {
      excess = divide(totals.at[0], row.width(), row.inverse_width());
      spread = fmaf(-excess, excess, __fmul_rn(totals.at[1], row.inverse_width()));
    };
    totals = row.sum([&](Slot slot) { return terms(x(slot), slot); });
    take_moments();

    const bool far = !(excess * excess <= spread && spread <= FLT_MAX);
    if (row.for_any_neighbor(far)) {
      if (far) pivot = excess;
      totals = row.sum([&](Slot slot) { return terms(row.trim(x(slot) - pivot, slot), slot); });
      take_moments();
    }
    const float variance = __fadd_rn(at_least(spread, 0.0f), eps);
    const float mean = __fadd_rn(pivot, excess);
    return {mean, excess - (mean - pivot), variance, rsqrtf(variance)};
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
    Floats<4> totals;
    const auto statistics =
        about_a_near_pivot(row, x, eps, totals, [&](const Values& d, Slot slot) {
          const Values incoming = g(slot);
          return Floats<4>{sum(d), dot(d, d), sum(incoming), dot(d, incoming)};
        });
    const float excess = divide(totals.at[0], row.width(), row.inverse_width());
    const float along_centered = fmaf(-excess, totals.at[2], totals.at[3]);
    return {statistics, divide(totals.at[2], row.width(), row.inverse_width()),
            along_centered * row.inverse_width() * statistics.rstd};
  }
};

}  // namespace normkern
