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

NORMKERN_DEVICE float rounded(float value, DType dtype) {
  return round_to<Any>(Values{{value}}, dtype).at[0];
}

constexpr float kFp8Headroom = 512.0f;  // The power of two above the largest code.

// What turns the sums of one of a layer's rows into results.
struct RowResults {
  float scale = 1.0f, bias = 0.0f;

  NORMKERN_DEVICE RowResults(const Layer& layer, int64_t row) {
    const Results& to = layer.results;
    if (const float* const given = layer.weight.row_scale(row)) scale = *given;
    if (to.bias) bias = read(to.bias, row * to.bias_stride, to.bias_dtype);
  }

  NORMKERN_DEVICE float of(const Tokens& tokens, int64_t token, float sum) const {
    if (tokens.scale) {
      // Codes hold an infinity as their largest value. Its scale tells, and overflows here.
      sum *= tokens.scale[token * tokens.scale_stride] * kFp8Headroom * (1 / kFp8Headroom);
    }
    return of(sum);
  }

  NORMKERN_DEVICE float of(float sum) const { return fmaf(sum, scale, bias); }
};

NORMKERN_DEVICE void store(const Results& to, int64_t token, int64_t row, float value) {
  write(to.data, token * to.stride + row, to.dtype, value);
}

}  // namespace normkern
