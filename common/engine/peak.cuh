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
    NORMKERN_DEVICE float operator()(float first, float second) const {
      if constexpr (kIs16Bit<T>) {
        uint32_t a = __float_as_uint(first), b = __float_as_uint(second);
#if __CUDA_ARCH__ >= 860
        if constexpr (std::is_same_v<T, Half>) {
          asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        } else {
          asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        }
#else
        a = __vmaxu2(a & 0x7fff7fff, b & 0x7fff7fff);
#endif
        return __uint_as_float(a);
      } else {
        return larger_magnitude(first, second);
      }
    }
  };

  NORMKERN_DEVICE float value() const {
    if constexpr (kIs16Bit<T>) {
      const float swapped = __uint_as_float(__byte_perm(__float_as_uint(word), 0, 0x1032));
      const Chunk<T> largest{{__float_as_uint(Larger{}(word, swapped))}};
      // Both halves hold it. In bf16, one mask then unpacks the upper and drops its sign.
      return __uint_as_float(__float_as_uint(unpack(largest).at[1]) & 0x7fffffff);
    } else {
      return word;
    }
  }
};

template <class T>
NORMKERN_DEVICE Peak<T> peak_of(const Chunk<T>& chunk) {
  const typename Peak<T>::Larger larger;
  if constexpr (kIs16Bit<T>) {
    const auto word = [&](int i) { return __uint_as_float(chunk.words[i]); };
    return {larger(larger(word(0), word(1)), larger(word(2), word(3)))};
  } else {
    float largest = 0.0f;
#pragma unroll
    for (uint32_t word : chunk.words) largest = larger(largest, __uint_as_float(word & 0x7fffffff));
    return {largest};
  }
}

}  // namespace normkern
