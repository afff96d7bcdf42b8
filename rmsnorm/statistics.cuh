// RMSNorm's statistics: n = x * rstd, with rstd = 1 / sqrt(mean(x²) + eps).
#pragma once

#include "common/engine/grid.cuh"
#include "common/engine/values.cuh"

namespace normkern {

struct RootMeanSquare {
  static constexpr bool kUsuallyBiased = false;
  static constexpr int kReductions = 1;

  float variance;  // With eps.
  float rstd;

  NORMKERN_DEVICE Values normalized(const Values& x) const { return x * rstd; }
  NORMKERN_DEVICE Values scaled(const Values& x, const Values& w) const { return x * w * rstd; }

  NORMKERN_DEVICE Values affine(const Values& x, const Values& w, const Values& bias) const {
    return multiply_add(x * w, rstd, bias);
  }

  template <class Row, class Source>
  static NORMKERN_DEVICE RootMeanSquare measure(Row& row, Source x, float eps) {
    const auto totals = row.sum([&](Slot slot) {
      const Values values = x(slot);
      return Floats<1>{dot(values, values)};
    });
    return from_squares(row, totals.at[0], eps);
  }

  struct Gradient;

 private:
  template <class Row>
  static NORMKERN_DEVICE RootMeanSquare from_squares(const Row& row, float squares, float eps) {
    const float variance = fmaf(squares, row.inverse_width(), eps);
    return {variance, rsqrtf(variance)};
  }
};

// Turns g, the gradient of n, into that of x: (g - n * mean(g * n)) * rstd.
struct RootMeanSquare::Gradient {
  RootMeanSquare statistics;
  float along_n;

  NORMKERN_DEVICE Values operator()(const Values& g, const Values& n) const {
    return multiply_add(n, -along_n, g) * statistics.rstd;
  }

  template <class Row, class Source, class Incoming>
  static NORMKERN_DEVICE Gradient measure(Row& row, Source x, Incoming g, float eps) {
    const auto totals = row.sum([&](Slot slot) {
      const Values values = x(slot);
      return Floats<2>{dot(values, values), dot(values, g(slot))};
    });
    const RootMeanSquare statistics = from_squares(row, totals.at[0], eps);
    return {statistics, totals.at[1] * row.inverse_width() * statistics.rstd};
  }
};

}  // namespace normkern
