// Single values, whose dtype is known only when the kernel runs.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "linear/weights.cuh"

namespace normkern {

NORMKERN_DEVICE float e4m3_value(uint8_t code) {
  return first_of(E4M3Codes::pair(code, 0)) * 0x1p120f;
}

NORMKERN_DEVICE float read(const char* data, int64_t index, DType dtype) {
  if (dtype == DType::kFloat32) return reinterpret_cast<const float*>(data)[index];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(data)[index];
  return dtype == DType::kBFloat16 ? first_of(bits) : __half2float(__ushort_as_half(bits));
}

// Both in one word, rounded to a 16-bit dtype.
NORMKERN_DEVICE uint32_t narrowed(float first, float second, DType dtype) {
  return dtype == DType::kBFloat16 ? bit_cast<uint32_t>(__floats2bfloat162_rn(first, second))
                                   : bit_cast<uint32_t>(__floats2half2_rn(first, second));
}

NORMKERN_DEVICE void write(char* data, int64_t index, DType dtype, float value) {
  if (dtype == DType::kFloat32) {
    reinterpret_cast<float*>(data)[index] = value;
  } else {
    reinterpret_cast<uint16_t*>(data)[index] = narrowed(value, 0.0f, dtype);
  }
}

constexpr float kFp8Headroom = 512.0f;  // The power of two above the largest code.

// What turns the sums of one of the weight's rows into results.
struct RowResults {
  const Product& product;
  int64_t row;
  float scale = 1.0f, bias = 0.0f;

  NORMKERN_DEVICE RowResults(const Product& product, int64_t row) : product(product), row(row) {
    const Results& to = product.results;
    if (const float* const given = product.weight.row_scale(row)) scale = *given;
    if (to.bias) bias = read(to.bias, row * to.bias_stride, to.bias_dtype);
  }

  NORMKERN_DEVICE void store(int64_t token, float sum) const {
    const Tokens& tokens = product.tokens;
    if (tokens.scale) {
      // Codes hold an infinity as their largest value. Its scale tells, and overflows here.
      sum *= tokens.scale[token * tokens.scale_stride] * kFp8Headroom * (1 / kFp8Headroom);
    }
    const Results& to = product.results;
    write(to.data, token * to.stride + row, to.dtype, fmaf(sum, scale, bias));
  }
};

}  // namespace normkern
