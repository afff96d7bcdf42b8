// FP8 under fp32 scales: data = e4m3(y * (1 / scale)).
#pragma once

#include "common/formats/e4m3.cuh"
#include "common/formats/scales.cuh"

namespace normkern {

// The floor keeps the reciprocal finite.
NORMKERN_DEVICE float fp8_scale(float amax, bool power_of_two) {
  const float scale = at_least(divide(amax, E4M3::kLargest, 1.0f / E4M3::kLargest), FLT_MIN);
  if (!power_of_two || scale != scale) return scale;
  return __uint_as_float((__float_as_uint(scale) + 0x007fffff) & 0x7f800000);
}

// Under one scale for the whole row.
template <class Row, class Source>
NORMKERN_DEVICE void store_fp8(const Row& row, const Encoding& to, Source values, float scale) {
  auto y = row.this_tile(values);
  if (__builtin_expect(fabsf(scale) < FLT_MIN, false)) {
    rescale(row, y, kMagnification);
    scale = magnified(scale);
  }
  const float inverse = __frcp_rn(scale) * (to.fnuz ? 2.0f : 1.0f);
  auto codes = row.this_tile([&](Slot slot) { return encode(E4M3{}, y(slot), inverse); });
  if (to.fnuz) codes = row.this_tile([&](Slot slot) { return to_fnuz(codes(slot)); });
  row.template write<E4M3>(data_span<E4M3>(row, to), codes);
}

// With a scale for every 64 or 128 columns.
template <class Row, class Source>
NORMKERN_DEVICE void store_fp8_groups(const Row& row, const Encoding& to, Source y) {
  const GroupScales scales(row, to);
  store_groups<E4M3, 64, 128>(row, to, y, to.group_width, [&](Slot slot, float amax, bool writes) {
    const float scale = fp8_scale(at_most(amax, FLT_MAX), to.power_of_two);
    if (writes && row.exists() && slot.column < row.width()) scales.write(slot, scale);
    return reciprocal_of_normal(scale);
  });
}

}  // namespace normkern
