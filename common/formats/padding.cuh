// The zeroed rows that some layouts append. The launch covers them as if they were input.
#pragma once

#include "common/formats/scales.cuh"

namespace normkern {

// For a row past the last. It does not shuffle, as the rest of the warp may have real rows.
template <class Row>
NORMKERN_DEVICE void zero_padding_row(Row& row, const Encoding& to) {
  if (row.index() >= to.padded_rows) return;
  const BlockScales block_scales(row, to, to.group_width);
  row.sweep([&] {
  // Not `row.each`, which unrolls: every quantising kernel has this, and seldom runs it.
#pragma unroll 1
    for (int index = 0; index < Row::kSlots; ++index) {
      const Slot slot = row.slot(index);
      const bool leads_group = (slot.column & (to.group_width - 1)) == 0;
      if (to.swizzled) {
        if (leads_group) block_scales.write(slot, 0);
        continue;
      }
#pragma unroll 1
      for (int column = slot.column; column < min(slot.column + kChunk, row.width()); ++column) {
        to.data[row.index() * row.width() + column] = 0;
      }
      if (to.scheme == Scheme::kFp8Groups && leads_group && slot.column < row.width()) {
        GroupScales(row, to).write(slot, 0.0f);
      }
    }
  });
  if (to.scheme == Scheme::kFp8Rows && row.is_leader()) to.scale[row.index()] = 0.0f;
}

}  // namespace normkern
