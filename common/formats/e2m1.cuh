// The 4-bit element type: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign. Conversions round to the
// even code and saturate. It has no NaN, so a block's scale must carry that.
#pragma once

#include <cmath>

#include "common/engine/chunk.cuh"

// CUDA 12.8 knows only the second kind of macro.
#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000 || defined(__CUDA_ARCH_FEAT_SM100_ALL) || \
    defined(__CUDA_ARCH_FEAT_SM101_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL)
#define NORMKERN_HARDWARE_FP4
#endif

namespace normkern {

struct E2M1 {
  static constexpr float kLargest = 6.0f;

  // The codes of `values * multiplier`, the first in the lowest nibble.
  static NORMKERN_ANYWHERE uint32_t encode_in_software(const Values& values, float multiplier) {
    uint32_t magnitudes = 0, signs = 0;
#pragma unroll
    for (int i = kChunk - 1; i >= 0; --i) {
      // As a function of the magnitude a, the code is the lowest of three lines, rounded: 2a up to
      // 2, a + 2 up to 4, and one that steps from 6 to 7 just past a = 5. Adding 2^23 does the
      // rounding, and working with a / 8 lets the multiplication clamp for free.
      const float eighth = saturate(fabsf(values.at[i]) * (multiplier * 0.125f));
      const int32_t halves = bit_cast<int32_t>(fmaf(eighth, 16.0f, kShift));
      const int32_t ones = bit_cast<int32_t>(fmaf(eighth, 8.0f, kShift + 2.0f));
      const int32_t top = bit_cast<int32_t>(fmaf(eighth, kJustBelowFourFifths, kShift + 6.0f));
      magnitudes = 16 * magnitudes + min(min(halves, ones), top);
      signs = append_top_nibble(signs, values.at[i]);
    }
    // The bits of the last two shifts have not left the word.
    return (magnitudes - 17 * bit_cast<uint32_t>(kShift + 0.0f)) | (signs & 0x88888888);
  }

 private:
  static constexpr float kShift = 0x1p23f;
  static constexpr float kJustBelowFourFifths = 0x1.999998p-1f;

  static NORMKERN_ANYWHERE uint32_t append_top_nibble(uint32_t word, float value) {
#ifdef __CUDA_ARCH__
    // One instruction. Given the shifts, the compiler makes it two or three.
    asm("shf.l.wrap.b32 %0, %1, %0, 4;" : "+r"(word) : "r"(__float_as_uint(value)));
    return word;
#else
    return word << 4 | bit_cast<uint32_t>(value) >> 28;
#endif
  }

  static NORMKERN_ANYWHERE float saturate(float value) {
#ifdef __CUDA_ARCH__
    return __saturatef(value);
#else
    return fminf(fmaxf(value, 0.0f), 1.0f);
#endif
  }
};

template <>
constexpr int kBitsOf<E2M1> = 4;

// A multiplier that is zero or a NaN gives zeros.
NORMKERN_DEVICE Chunk<E2M1> encode(E2M1, const Values& values, float multiplier) {
#ifdef NORMKERN_HARDWARE_FP4
  const Values scaled = values * multiplier;
  const float* v = scaled.at;
  uint32_t word;
  asm("{ .reg .b8 a, b, c, d;\n"
      "  cvt.rn.satfinite.e2m1x2.f32 a, %2, %1;\n"
      "  cvt.rn.satfinite.e2m1x2.f32 b, %4, %3;\n"
      "  cvt.rn.satfinite.e2m1x2.f32 c, %6, %5;\n"
      "  cvt.rn.satfinite.e2m1x2.f32 d, %8, %7;\n"
      "  mov.b32 %0, {a, b, c, d}; }"
      : "=r"(word)
      : "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "f"(v[4]), "f"(v[5]), "f"(v[6]), "f"(v[7]));
#else
  const uint32_t word = E2M1::encode_in_software(values, multiplier);
#endif
  return {{multiplier > 0.0f ? word : 0}};
}

}  // namespace normkern
