// The 4-bit element type: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, with a sign. Conversions round to the
// even code and saturate. It has no NaN, so a block's scale must carry that.
#pragma once

#include <cmath>

#include "common/formats/e4m3.cuh"

// CUDA 12.8 knows only the second kind of macro.
#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000 || defined(__CUDA_ARCH_FEAT_SM100_ALL) || \
    defined(__CUDA_ARCH_FEAT_SM101_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL)
#define NORMKERN_HARDWARE_FP4
#endif

namespace normkern {

struct E2M1 {
  static constexpr float kLargest = 6.0f;

  // Below this, `magnitudes` drops the last bits of a multiplier, unless it is a power of two.
  static constexpr float kSmallestMultiplier = 0x1p-118f;

  // The codes of `|values| * multiplier`, the first in the lowest nibble.
  static NORMKERN_ANYWHERE uint32_t magnitudes(const Values& values, float multiplier) {
    float codes[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      // For a magnitude a, the code is the lowest of three lines, rounded: 2a, a + 2, and one that
      // leaves 6.5 just past a = 5. The sum a + 2 loses a's last bit, so that line is tilted by a
      // few bits, which keeps the neighbours of 2.5 and 3.5 off those ties.
      const float halves = saturate(fabsf(values.at[i]) * (multiplier * (2 * kStep)));
      const float ones = fmaf(halves, 0x1.fffffap-2f, 0x1.000004p1f * kStep);
      const float top = fmaf(halves, 0x1.999998p-26f, 6.5f * kStep);
      codes[i] = lowest(halves, ones, top);
    }
    return count_steps(codes[0], codes[2], codes[4], codes[6]) +
           count_steps(codes[1], codes[3], codes[5], codes[7]) * 16;
  }

  // Each in the top bit of its nibble.
  template <class T>
  static NORMKERN_ANYWHERE uint32_t signs(const Chunk<T>& chunk) {
    const auto pair = [&](int i) {
      if constexpr (kIs16Bit<T>) {
        return chunk.words[i];
      } else {
        return pick_signs<3, 3, 7, 7>(chunk.words[2 * i], chunk.words[2 * i + 1]);
      }
    };
    const uint32_t first = pick_signs<1, 3, 5, 7>(pair(0), pair(1));
    const uint32_t last = pick_signs<1, 3, 5, 7>(pair(2), pair(3));
    return (pick_signs<0, 2, 4, 6>(first, last) & 0x08080808) |
           (pick_signs<1, 3, 5, 7>(first, last) & 0x80808080);
  }

 private:
  // Codes are counted in the step of E4M3's smallest, so that its conversion rounds and packs them.
  static constexpr float kStep = 0x1p-9f;

  // Four rounded counts, the first in the lowest byte.
  static NORMKERN_ANYWHERE uint32_t count_steps(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
    return E4M3::encode(a, b, c, d);
#else
    constexpr float kShift = 0x1p23f * kStep;
    const auto bytes = [](float a, float b, float c, float d) {
      const auto bits = [](float value) { return bit_cast<uint32_t>(value + kShift); };
      return bits(a) + (bits(b) << 8) + (bits(c) << 16) + (bits(d) << 24);
    };
    return bytes(a, b, c, d) - bytes(0, 0, 0, 0);
#endif
  }

  // Of numbers that are not negative. As integers they take one instruction.
  static NORMKERN_ANYWHERE float lowest(float a, float b, float c) {
    return bit_cast<float>(min(min(bit_cast<int>(a), bit_cast<int>(b)), bit_cast<int>(c)));
  }

  // Four bytes, each filled with the top bit of one of the eight in `low` and `high`.
  template <int kA, int kB, int kC, int kD>
  static NORMKERN_ANYWHERE uint32_t pick_signs(uint32_t low, uint32_t high) {
#ifdef __CUDA_ARCH__
    constexpr int kSelector = 0x8888 | kA | kB << 4 | kC << 8 | kD << 12;
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "n"(kSelector));
    return low;
#else
    const auto sign = [&](int byte) {
      return (byte < 4 ? low : high) >> byte % 4 * 8 & 0x80 ? 0xffu : 0;
    };
    return sign(kA) | sign(kB) << 8 | sign(kC) << 16 | sign(kD) << 24;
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
template <class T>
NORMKERN_DEVICE Chunk<E2M1> encode(E2M1, const Chunk<T>& chunk, float multiplier) {
#ifdef NORMKERN_HARDWARE_FP4
  const Values scaled = unpack(chunk) * multiplier;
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
  return {{multiplier > 0.0f ? word : 0}};
#else
  const uint32_t magnitudes = E2M1::magnitudes(unpack(chunk), multiplier);
  return {{multiplier > 0.0f ? magnitudes | E2M1::signs(chunk) : magnitudes}};
#endif
}

}  // namespace normkern
