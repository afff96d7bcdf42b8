// Activation functions and their slopes, in the operations that PyTorch's CUDA kernels use.
#pragma once

#include <cfloat>

#include "common/engine/values.cuh"

namespace normkern {

// a / b for b >= 1. The division operator gets the same result, but its branch for extreme
// operands keeps a chunk's eight divisions from overlapping.
NORMKERN_DEVICE float divide_by_at_least_one(float a, float b) {
  const float reciprocal = approximate_reciprocal(b);
  const float quotient = __fmul_rn(a, reciprocal);
  // An infinite operand makes the remainder a NaN, which fminf drops.
  return fmaf(fminf(fmaf(-b, quotient, a), FLT_MAX), reciprocal, quotient);
}

NORMKERN_DEVICE float over_one_plus_exp(float numerator, float x) {
  return divide_by_at_least_one(numerator, __fadd_rn(1.0f, expf(-x)));
}

struct Sigmoid {
  static NORMKERN_DEVICE float value(float x) { return over_one_plus_exp(1.0f, x); }

  static NORMKERN_DEVICE float slope(float x) {
    const float sigmoid = value(x);
    return __fmul_rn(sigmoid, 1.0f - sigmoid);
  }
};

struct Silu {
  static NORMKERN_DEVICE float value(float x) { return over_one_plus_exp(x, x); }

  static NORMKERN_DEVICE float slope(float x) {
    const float sigmoid = Sigmoid::value(x);
    return __fmul_rn(sigmoid, fmaf(x, 1.0f - sigmoid, 1.0f));
  }
};

struct Gelu {
  static constexpr float kSqrtHalf = 0.70710678118654752440f;
  static constexpr float kPeakDensity = 0.39894228040143267794f;

  static NORMKERN_DEVICE float twice_cdf(float x) { return __fadd_rn(1.0f, erff(x * kSqrtHalf)); }
  static NORMKERN_DEVICE float value(float x) { return __fmul_rn(0.5f * x, twice_cdf(x)); }

  static NORMKERN_DEVICE float slope(float x) {
    return fmaf(x, expf(-0.5f * x * x) * kPeakDensity, 0.5f * twice_cdf(x));
  }
};

struct GeluTanh {
  static constexpr float kBeta = 0.79788456080286535588f;
  static constexpr float kKappa = 0.044715f;

  static NORMKERN_DEVICE float tanh_term(float x) {
    return tanhf(kBeta * fmaf(kKappa, x * x * x, x));
  }

  static NORMKERN_DEVICE float value(float x) {
    return __fmul_rn(0.5f * x, __fadd_rn(1.0f, tanh_term(x)));
  }

  static NORMKERN_DEVICE float slope(float x) {
    const float t = tanh_term(x);
    const float inner_slope = kBeta * fmaf(3.0f * kKappa, x * x, 1.0f);
    return fmaf(0.5f * x * fmaf(-t, t, 1.0f), inner_slope, fmaf(0.5f, t, 0.5f));
  }
};

template <class Activation>
NORMKERN_DEVICE Values activate(Activation, const Values& x) {
  return map([](float value) { return Activation::value(value); }, x);
}

template <class Activation>
NORMKERN_DEVICE Values slope_of(Activation, const Values& x) {
  return map([](float value) { return Activation::slope(value); }, x);
}

}  // namespace normkern
