// Arithmetic on a chunk: eight neighbouring columns of a row, in fp32.
//
// The operators round after every step and are never contracted into FMAs, so that a formula
// gives the same bits in every kernel that it is compiled into.
#pragma once

#include "common/engine/hardware.cuh"
#include "common/engine/plan.h"

namespace normkern {

template <int kCount>
struct Floats {
  float at[kCount];
};

using Values = Floats<kChunk>;

template <class Function, int kCount, class... Others>
NORMKERN_DEVICE Floats<kCount> map(Function function, const Floats<kCount>& first,
                                   const Others&... others) {
  Floats<kCount> result;
#pragma unroll
  for (int i = 0; i < kCount; ++i) result.at[i] = function(first.at[i], others.at[i]...);
  return result;
}

NORMKERN_DEVICE Values operator+(const Values& a, const Values& b) {
  return map([](float x, float y) { return __fadd_rn(x, y); }, a, b);
}

NORMKERN_DEVICE Values operator*(const Values& a, const Values& b) {
  return map([](float x, float y) { return __fmul_rn(x, y); }, a, b);
}

NORMKERN_DEVICE Values operator+(const Values& a, float b) {
  return map([b](float x) { return __fadd_rn(x, b); }, a);
}

NORMKERN_DEVICE Values operator-(const Values& a, float b) { return a + -b; }

NORMKERN_DEVICE Values operator*(const Values& a, float b) {
  return map([b](float x) { return __fmul_rn(x, b); }, a);
}

// a * b + c, rounded once.
NORMKERN_DEVICE Values multiply_add(const Values& a, const Values& b, const Values& c) {
  return map([](float x, float y, float z) { return fmaf(x, y, z); }, a, b, c);
}

NORMKERN_DEVICE Values multiply_add(const Values& a, float b, const Values& c) {
  return map([b](float x, float z) { return fmaf(x, b, z); }, a, c);
}

NORMKERN_DEVICE float sum(const Values& a) {
  float total = a.at[0];
#pragma unroll
  for (int i = 1; i < kChunk; ++i) total = __fadd_rn(total, a.at[i]);
  return total;
}

NORMKERN_DEVICE float dot(const Values& a, const Values& b) {
  float total = __fmul_rn(a.at[0], b.at[0]);
#pragma unroll
  for (int i = 1; i < kChunk; ++i) total = fmaf(a.at[i], b.at[i], total);
  return total;
}

// a / b, rounded as the operator rounds it, in three instructions given `reciprocal` = 1 / b.
// The quotient must be finite.
NORMKERN_DEVICE float divide(float a, float b, float reciprocal) {
  const float quotient = __fmul_rn(a, reciprocal);
  return fmaf(fmaf(-b, quotient, a), reciprocal, quotient);
}

// 1 / value, as __frcp_rn gives it for a value whose reciprocal is normal too, but with no branch.
NORMKERN_DEVICE float reciprocal_of_normal(float value) {
  const float estimate = approximate_reciprocal(value);
  return fmaf(fmaf(-value, estimate, 1.0f), estimate, estimate);
}

// Unlike fminf and fmaxf, these keep a NaN.
NORMKERN_DEVICE float at_least(float value, float limit) { return value < limit ? limit : value; }

NORMKERN_DEVICE float at_most(float value, float limit) {
#if __CUDA_ARCH__ >= 800
  // The compiler finds this by itself only for a constant limit.
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
#else
  return value > limit ? limit : value;
#endif
}

// The larger of two numbers that are not negative, or a NaN if either is one.
NORMKERN_DEVICE float larger_magnitude(float a, float b) {
  return __uint_as_float(max(__float_as_uint(a), __float_as_uint(b)));
}

}  // namespace normkern
