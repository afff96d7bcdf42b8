// The largest magnitude among some chunks, or a NaN if they hold one.
#pragma once

#include "common/engine/chunk.cuh"

namespace normkern {

// For a 16-bit type it keeps two candidates, in the halves of a word, and their signs mean nothing.
// So it is cheapest to combine peaks first and take the `value` once.
template <class T>
struct Peak {
  float word = 0.0f;  // A float, as that is what reductions pass between lanes.

  struct Larger {
    NORMKERN_DEVICE float operator()(float a, float b) const {
      if constexpr (kIs16Bit<T>) {
        return __uint_as_float(larger_halves(__float_as_uint(a), __float_as_uint(b)));
      } else {
        return larger_magnitude(a, b);
      }
    }
  };

  NORMKERN_DEVICE float value() const {
    if constexpr (kIs16Bit<T>) {
      const uint32_t pair = __float_as_uint(word);
      const Chunk<T> largest{{larger_halves(pair, __byte_perm(pair, 0, 0x1032))}};
      // Both halves hold it. In bf16, one mask then unpacks the upper and drops its sign.
      return __uint_as_float(__float_as_uint(unpack(largest).at[1]) & 0x7fffffff);
    } else {
      return word;
    }
  }

  static NORMKERN_DEVICE uint32_t larger_halves(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 860
    if constexpr (std::is_same_v<T, Half>) {
      asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    } else {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    }
    return a;
#else
    return __vmaxu2(a & 0x7fff7fff, b & 0x7fff7fff);
#endif
  }
};

template <class T>
NORMKERN_DEVICE Peak<T> peak_of(const Chunk<T>& chunk) {
  const uint32_t* words = chunk.words;
  if constexpr (kIs16Bit<T>) {
    const auto larger = [](uint32_t a, uint32_t b) { return Peak<T>::larger_halves(a, b); };
    return {__uint_as_float(larger(larger(words[0], words[1]), larger(words[2], words[3])))};
  } else {
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      largest = larger_magnitude(largest, __uint_as_float(words[i] & 0x7fffffff));
    }
    return {largest};
  }
}

}  // namespace normkern
