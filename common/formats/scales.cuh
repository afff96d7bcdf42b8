// What the formats share: finding maxima, and the places of data and scales.
#pragma once

#include <cfloat>
#include <numeric>

#include "common/destination.h"
#include "common/engine/row.cuh"

namespace normkern {

// An infinity counts as the largest finite number.
template <class Row, class Source>
NORMKERN_DEVICE float row_amax(Row& row, Source y) {
  return at_most(row.largest(y), FLT_MAX);
}

// Under a smaller scale, NVFP4's 1 / (scale * block scale) could overflow.
constexpr float kSmallestNvfp4Scale = 0x1p-117f;

// A given scale may be too small to have a reciprocal. Multiplying it and the row by this changes
// no code: a value that overflows would have saturated anyway.
constexpr float kMagnification = 0x1p64f;

NORMKERN_DEVICE float magnified(float scale) {
  return copysignf(fmaxf(fabsf(scale) * kMagnification, kSmallestNvfp4Scale), scale);
}

template <class Row, class T>
NORMKERN_DEVICE void rescale(const Row& row, Held<Chunk<T>, Row::kSlots>& y, float factor) {
  y = row.this_tile([&](Slot slot) { return pack<T>(unpack(y(slot)) * factor); });
}

template <class Element, class Row>
NORMKERN_DEVICE Span data_span(const Row& row, const Encoding& to) {
  return {computed_now(to.data + row.index() * bytes_before<Element>(row.width())),
          row.exists() ? row.width() : 0};
}

// Writes a row whose groups of `width` columns, from kLeast to kMost, each have their own scale.
//
// `scale_group(slot, amax, writes)` finds a group's scale, stores it if `writes`, and returns what
// to multiply by. The lanes that share a group each do that for a different slot.
template <class Element, int kLeast, int kMost, class Row, class Source, class ScaleGroup>
NORMKERN_DEVICE void store_groups(const Row& row, const Encoding& to, Source y, int width,
                                  ScaleGroup scale_group) {
  using GroupPeak = decltype(peak_of(y(Slot{})));
  constexpr int kShared = std::gcd(Row::kSlots, kLeast / kChunk);
  const int lanes = width / kChunk;
  Held<float, Row::kSlots> multipliers;
#pragma unroll
  for (int first = 0; first < Row::kSlots; first += kShared) {
    Floats<kShared> peaks;
#pragma unroll
    for (int i = 0; i < kShared; ++i) peaks.at[i] = peak_of(y(row.slot(first + i))).word;
    const GroupPeak peak{scattered<kMost / kChunk>(peaks, typename GroupPeak::Larger{}, lanes)};
    const float own = scale_group(row.slot(first + team_lane() % kShared), peak.value(),
                                  (team_lane() & (lanes - 1)) < kShared);
#pragma unroll
    for (int i = 0; i < kShared; ++i) {
      multipliers.items[first + i] = kShared == 1 ? own : __shfl_sync(~0u, own, i, kShared);
    }
  }
  row.template write<Element>(data_span<Element>(row, to), [&](Slot slot) {
    return encode(Element{}, y(slot), multipliers(slot));
  });
}

// A row's fp32 scales, one for every 64 or 128 columns.
class GroupScales {
 public:
  template <class Row>
  NORMKERN_DEVICE GroupScales(const Row& row, const Encoding& to)
      : first_(to.scale + row.index() * to.scale_row_stride),
        stride_(to.scale_group_stride),
        shift_(to.group_width == 64 ? 6 : 7) {}

  NORMKERN_DEVICE void write(Slot slot, float scale) const {
    first_[(slot.column >> shift_) * stride_] = scale;
  }

 private:
  float* first_;
  int64_t stride_;
  unsigned shift_;
};

// A row's one-byte scales, one for every 16 or 32 columns.
//
// Swizzled, they lie in tiles of 128 rows by 4 scales, ordered by (row % 32, row / 32, scale).
// The launch covers the columns that pad a tile, so they are zeroed here.
class BlockScales {
 public:
  template <class Row>
  NORMKERN_DEVICE BlockScales(const Row& row, const Encoding& to, int block_width)
      : shift_(block_width == 16 ? 4 : 5), live_(row.exists() ? row.width() : 0) {
    const uint64_t r = row.index();
    const unsigned scales = row.width() >> shift_;
    uint64_t offset = r * scales;
    if (to.swizzled) {
      const unsigned padded = round_up(scales, kTileScales);
      offset = r / kTileRows * kTileRows * padded + r % 32 * 16 + r / 32 % 4 * 4;
      gap_ = kTileScales * (kTileRows - 1);
      covered_ = padded << shift_;
    } else {
      covered_ = row.width();
    }
    first_ = computed_now(reinterpret_cast<char*>(to.block_scale) + offset);
    if (r >= to.padded_rows) covered_ = 0;
  }

  NORMKERN_DEVICE void write(Slot slot, uint32_t code) const {
    const unsigned block = static_cast<unsigned>(slot.column) >> shift_;
    char* const place = in_global_memory(first_) + (block + block / kTileScales * gap_);
    if (slot.column < covered_) *place = slot.column < live_ ? code : 0;
  }

 private:
  char* first_;
  unsigned gap_ = 0;  // Bytes of other rows between two of this row's runs of four.
  unsigned shift_;
  int live_;
  int covered_;
};

}  // namespace normkern
