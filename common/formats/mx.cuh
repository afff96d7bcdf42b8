// MXFP8 and MXFP4: a power-of-two scale for every 32 columns, the smallest that clips nothing.
#pragma once

#include "common/formats/e2m1.cuh"
#include "common/formats/e4m3.cuh"
#include "common/formats/scales.cuh"

namespace normkern {

template <class Element, class Row, class Source>
NORMKERN_DEVICE void store_mx(const Row& row, const Encoding& to, Source y) {
  constexpr int kBlock = 32;
  constexpr int kBias = 127;
  constexpr int kNan = 255;
  const BlockScales block_scales(row, to, kBlock);
  store_groups<Element, kBlock, kBlock>(
      row, to, y, kBlock, [&](Slot slot, float amax, bool writes) {
        // ceil(log2(amax / largest)) is the exponents' difference, plus one if amax has the larger
        // mantissa. An infinity comes out as the largest finite number does.
        const int exponent =
            (__float_as_int(amax) - __float_as_int(Element::kLargest) + 0x7fffff) >> 23;
        const bool nan = amax != amax;
        const int code = nan ? kNan : max(exponent + kBias, 0);
        if (writes) block_scales.write(slot, code);
        return nan ? amax : __int_as_float((2 * kBias - code) << 23);
      });
}

}  // namespace normkern
