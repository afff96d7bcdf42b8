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

// One scale for the whole row: given, or from its maximum.
template <class Row, class Source>
NORMKERN_DEVICE void store_fp8(Row& row, const Encoding& to, Source y, float given_scale) {
  float scale = given_scale;
  if (!to.given_scale) {
    scale = fp8_scale(row_amax(row, y), to.power_of_two);
    if (row.is_leader() && row.index() < to.data_rows) {
      to.scale[row.index()] = row.exists() ? scale : 0.0f;
    }
  }
  const float inverse = row.exists() ? __frcp_rn(scale) : 0.0f;
  row.write(data_span<E4M3>(row, to), [&](Slot slot) {
    const Values scaled = unpack(y(slot)) * inverse;
    return to.fnuz ? encode_fnuz(scaled) : encode(E4M3{}, scaled);
  });
}

// One scale for every 64 or 128 columns.
template <class Row, class Source>
NORMKERN_DEVICE void store_fp8_groups(Row& row, const Encoding& to, Source y) {
  const Span data = data_span<E4M3>(row, to);
  const int group_shift = to.group_width == 64 ? 6 : 7;
  const bool leads_group = (team_lane() * kChunk & (to.group_width - 1)) == 0;
  float* const scales = to.scale + row.index() * to.scale_row_stride;
  row.write(data, [&](Slot slot) {
    const auto chunk = y(slot);
    const float amax = at_most(group_amax<128>(chunk, to.group_width), FLT_MAX);
    const float scale = fp8_scale(amax, to.power_of_two);
    if (leads_group && slot.column < data.width) {
      scales[(slot.column >> group_shift) * to.scale_group_stride] = row.exists() ? scale : 0.0f;
    }
    return encode(E4M3{}, unpack(chunk) * __frcp_rn(scale));
  });
}

}  // namespace normkern
