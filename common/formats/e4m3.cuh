// The 8-bit element type. Conversions round to even, saturate at 448 and keep a NaN, as 0x7f.
#pragma once

#include <cmath>

#include "common/engine/chunk.cuh"

namespace normkern {

struct E4M3 {
  static constexpr float kLargest = 448.0f;
  static constexpr uint32_t kNan = 0x7f;

  static NORMKERN_ANYWHERE uint32_t encode_in_software(float value) {
    if (value != value) return kNan;
    const float magnitude = fminf(fabsf(value), kLargest);
    const uint32_t bits = bit_cast<uint32_t>(magnitude);
    const uint32_t normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    // Next to 2^14 an fp32 step is 2^-9, the step of the subnormal codes.
    const uint32_t subnormal = bit_cast<uint32_t>(magnitude + 0x1p14f) & 0xf;
    return (magnitude < 0x1p-6f ? subnormal : normal) | (bit_cast<uint32_t>(value) >> 31 << 7);
  }

  // Four codes, the first in the lowest byte.
  static NORMKERN_DEVICE uint32_t encode(float a, float b = 0.0f, float c = 0.0f, float d = 0.0f) {
#if __CUDA_ARCH__ >= 890
    uint32_t word;
    asm("{ .reg .b16 low, high;\n"
        "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
        "  mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
#else
    return encode_in_software(a) | encode_in_software(b) << 8 | encode_in_software(c) << 16 |
           encode_in_software(d) << 24;
#endif
  }

  // For a code that is positive and no NaN.
  static NORMKERN_ANYWHERE float decode(uint32_t code) {
    return bit_cast<float>(code << 20) * 0x1p120f;
  }
};

template <>
constexpr int kBitsOf<E4M3> = 8;

template <class T>
NORMKERN_DEVICE Chunk<E4M3> encode(E4M3, const Chunk<T>& chunk, float multiplier) {
  const Values scaled = unpack(chunk) * multiplier;
  const float* v = scaled.at;
  return {{E4M3::encode(v[0], v[1], v[2], v[3]), E4M3::encode(v[4], v[5], v[6], v[7])}};
}

// The same codes in e4m3fnuz, where they mean half as much and NaN takes the place of -0.
NORMKERN_DEVICE Chunk<E4M3> to_fnuz(Chunk<E4M3> chunk) {
#pragma unroll
  for (uint32_t& word : chunk.words) {
    const uint32_t zeros = __vcmpeq4(word, 0x80808080), nans = __vcmpeq4(word, 0x7f7f7f7f);
    word = (word & ~zeros) ^ nans;
  }
  return chunk;
}

}  // namespace normkern
