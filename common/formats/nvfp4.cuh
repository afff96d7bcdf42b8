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

template <class Row, class Source>
NORMKERN_DEVICE void store_nvfp4(Row& row, const Encoding& to, Source y, float given_scale) {
  constexpr int kBlock = 16;
  float global = given_scale;
  if (!to.given_scale) {
    // The floor keeps 1 / g / s finite for the smallest s, 2^-9.
    global = at_least(__fdiv_rn(row_amax(row, y), to.divisor), 0x1p-117f);
    if (row.is_leader() && row.exists()) to.scale[row.index()] = global;
  }
  const float inverse = __frcp_rn(global);
  // From here on s saturates, so a larger amax would only risk an overflow.
  const float ceiling = fminf(E2M1::kLargest * E4M3::kLargest * global, FLT_MAX);

  const BlockScales<kBlock> block_scales(row, to);
  row.write(data_span<E2M1>(row, to), [&](Slot slot) {
    const auto chunk = y(slot);
    const float amax = at_most(group_amax<kBlock>(chunk), ceiling);
    const float ideal = divide(amax, E2M1::kLargest, 1.0f / E2M1::kLargest);
    const uint32_t code = E4M3::encode_pair(divide(ideal, global, inverse), 0.0f);
    block_scales.write(slot, code);

    // With four significant bits in s, an approximate reciprocal is enough for `divide`.
    const float stored = E4M3::decode(code);
    const float multiplier = divide(inverse, stored, approximate_reciprocal(stored));
    const Chunk<E2M1> codes = encode(E2M1{}, unpack(chunk) * multiplier);
    return code == 0 || code >= E4M3::kNan ? Chunk<E2M1>{} : codes;
  });
}

}  // namespace normkern
