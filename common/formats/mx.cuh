// MXFP8 and MXFP4: a power-of-two scale for every 32 columns, the smallest that clips nothing.
#pragma once

#include "common/formats/e2m1.cuh"
#include "common/formats/e4m3.cuh"
#include "common/formats/scales.cuh"

namespace normkern {

template <class Element, class Row, class Source>
NORMKERN_DEVICE void store_mx(Row& row, const Encoding& to, Source y) {
  constexpr int kBlock = 32;
  constexpr int kBias = 127;
  constexpr int kNan = 255;
  const BlockScales<kBlock> block_scales(row, to);
  row.write(data_span<Element>(row, to), [&](Slot slot) {
    const auto chunk = y(slot);
    const float amax = group_amax<kBlock>(chunk);
    // ceil(log2(amax / largest)) is the exponents' difference, plus one if amax has the larger
    // mantissa. An infinity comes out as the largest finite number does.
    const int exponent = (__float_as_int(amax) - __float_as_int(Element::kLargest) + 0x7fffff) >> 23;
    const bool nan = amax != amax;
    const int code = nan ? kNan : max(exponent + kBias, 0);
    block_scales.write(slot, code);

    const float inverse = nan ? amax : __int_as_float((2 * kBias - code) << 23);
    const Chunk<Element> codes = encode(Element{}, unpack(chunk) * inverse);
    return nan && std::is_same_v<Element, E2M1> ? Chunk<Element>{} : codes;
  });
}

}  // namespace normkern
