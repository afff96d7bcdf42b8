// NVFP4: E2M1 with an E4M3 scale `s` for every 16 columns, under an fp32 scale `g`.
//
//   s = e4m3(block amax / 6 / g)        data = e2m1(y * (1 / g / s))
//
// These are torchao's operations in torchao's order, which makes the bytes the same.
#pragma once

#include "common/formats/e2m1.cuh"
#include "common/formats/e4m3.cuh"
#include "common/formats/scales.cuh"

namespace normkern {

NORMKERN_DEVICE float nvfp4_scale(float amax, float divisor) {
  return at_least(__fdiv_rn(amax, divisor), kSmallestNvfp4Scale);
}

template <class Row, class T>
NORMKERN_DEVICE void store_nvfp4(const Row& row, const Encoding& to, Held<Chunk<T>, Row::kSlots> y,
                                 float global) {
  constexpr int kBlock = 16;
  if (__builtin_expect(fabsf(global) < kSmallestNvfp4Scale, false)) {
    rescale(row, y, kMagnification);
    global = magnified(global);
  }
  float inverse = __frcp_rn(global);
  // From here on s saturates, so a larger amax would only risk an overflow.
  float ceiling = fminf(E2M1::kLargest * E4M3::kLargest * global, FLT_MAX);
  if (__builtin_expect(inverse < E4M3::kLargest * E2M1::kSmallestMultiplier, false)) {
    // A smaller row under a smaller scale has the same codes.
    constexpr float kShrink = 0x1p-20f;
    rescale(row, y, kShrink);
    global *= kShrink;
    ceiling *= kShrink;
    inverse /= kShrink;
  }

  const BlockScales block_scales(row, to, kBlock);
  store_groups<E2M1, kBlock, kBlock>(row, to, y, kBlock, [&](Slot slot, float amax, bool writes) {
    const float ideal = divide(at_most(amax, ceiling), E2M1::kLargest, 1.0f / E2M1::kLargest);
    const uint32_t code = E4M3::encode(divide(ideal, global, inverse));
    if (writes) block_scales.write(slot, code);
    if (code == 0 || code >= E4M3::kNan) return 0.0f;
    // With four significant bits in s, an approximate reciprocal is enough for `divide`.
    const float stored = E4M3::decode(code);
    return divide(inverse, stored, approximate_reciprocal(stored));
  });
}

}  // namespace normkern
