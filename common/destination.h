// Where a forward op's rows go: to a tensor, to a quantised format, or to both.
#pragma once

#include <optional>

#include "common/operand.h"

namespace normkern {

// The numbers are those of normkern/_codes/encoding.py.
enum class Scheme : int { kFp8Static, kFp8Rows, kFp8Groups, kNvfp4, kMxfp8, kMxfp4 };

// The buffers are dense over the flattened rows, unless a stride says otherwise.
struct Encoding {
  Scheme scheme = Scheme::kFp8Static;
  int group_width = 1;  // Columns that share a block or group scale.
  char* data = nullptr;
  int64_t padded_rows = 0;  // With the zeroed rows of FP8 data and scales, or of swizzled scales.

  const float* given_scale = nullptr;
  float* scale = nullptr;
  int64_t scale_row_stride = 1;
  int64_t scale_group_stride = 0;
  uint8_t* block_scale = nullptr;

  float divisor = 1.0f;
  bool power_of_two = false;
  bool swizzled = false;
  bool fnuz = false;

  NORMKERN_ANYWHERE bool four_bits() const {
    return scheme == Scheme::kNvfp4 || scheme == Scheme::kMxfp4;
  }

  // With && and || this takes three times the instructions.
  NORMKERN_ANYWHERE bool scales_by_row() const {
    return (scheme == Scheme::kFp8Rows) | ((scheme == Scheme::kNvfp4) & !given_scale);
  }
};

// Swizzled block scales lie in tiles of this many rows and scales.
constexpr int kTileRows = 128;
constexpr int kTileScales = 4;

struct Destination {
  Operand plain;  // May be absent if there is an encoding.
  std::optional<Encoding> encoding;
};

}  // namespace normkern
