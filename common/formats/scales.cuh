// What the formats share: finding maxima, and the places of data and scales.
#pragma once

#include <cfloat>

#include "common/destination.h"
#include "common/engine/aligned.cuh"
#include "common/engine/reduce.cuh"

namespace normkern {

// An infinity counts as the largest finite number.
template <class Row, class Source>
NORMKERN_DEVICE float row_amax(Row& row, Source y) {
  return at_most(row.largest([&](Slot slot) { return amax(y(slot)); }), FLT_MAX);
}

// Of the `width` columns, at most kMost, around a chunk.
template <int kMost, class T>
NORMKERN_DEVICE float group_amax(const Chunk<T>& chunk, int width = kMost) {
  return across_lanes<kMost / kChunk>(amax(chunk), Largest{}, width / kChunk);
}

template <class Element, class Row>
NORMKERN_DEVICE Span data_span(const Row& row, const Encoding& to) {
  return {to.data + row.index() * bytes_before<Element>(row.width()),
          row.index() < to.data_rows ? row.width() : 0};
}

// A row's one-byte scales, one for each kBlock columns.
//
// Swizzled, they lie in tiles of 128 rows by 4 scales, ordered by (row % 32, row / 32, scale).
// The launch covers the tiles' padding as if it were rows and columns, so it is zeroed here.
template <int kBlock>
class BlockScales {
 public:
  template <class Row>
  NORMKERN_DEVICE BlockScales(const Row& row, const Encoding& to) {
    const uint64_t r = row.index();
    const unsigned scales = static_cast<unsigned>(row.width()) / kBlock;
    live_ = row.exists() ? scales : 0;
    if (to.swizzled) {
      const unsigned padded = round_up(scales, kTileScales);
      first_ = to.block_scale + r / kTileRows * kTileRows * padded + r % 32 * 16 + r / 32 % 4 * 4;
      gap_ = kTileScales * (kTileRows - 1);
      written_ = r < round_up<uint64_t>(to.data_rows, kTileRows) ? padded : 0;
    } else {
      first_ = to.block_scale + r * scales;
      gap_ = 0;
      written_ = live_;
    }
    if (team_lane() % (kBlock / kChunk) != 0) written_ = 0;
  }

  NORMKERN_DEVICE void write(Slot slot, uint32_t code) const {
    const unsigned block = static_cast<unsigned>(slot.column) / kBlock;
    if (block < written_) first_[block + block / kTileScales * gap_] = block < live_ ? code : 0;
  }

 private:
  uint8_t* first_;
  unsigned gap_;  // Bytes of other rows between two of this row's runs of four.
  unsigned live_;
  unsigned written_;
};

}  // namespace normkern
