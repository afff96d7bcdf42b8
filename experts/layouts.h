// Which kernels can read a projection's operands. Pure host code.
#pragma once

#include "common/engine/plan.h"
#include "experts/experts.h"

namespace normkern {

// The tensor cores' kernels read 16-byte vectors, along a weight's rows or along its columns.
enum class WeightLayout { kOther, kCodes, kRows, kColumns };

inline WeightLayout layout_of(const Projection& projection, const DeviceLimits& device) {
  const Stack& stack = projection.stack;
  const Weight& weight = stack.first;
  const bool has_vectors =
      device.multiplies_bf16 && projection.dtype() != DType::kFloat32 &&
      projection.input.aligned() && (weight.width | projection.output_width()) % kChunk == 0 &&
      (reinterpret_cast<intptr_t>(weight.data) | stack.expert_stride) % 16 == 0;
  if (!has_vectors) return WeightLayout::kOther;
  if (!stack.is_plain) return weight.aligned() ? WeightLayout::kCodes : WeightLayout::kOther;
  if (stack.column_stride == 2 && weight.stride % 16 == 0) return WeightLayout::kRows;
  if (weight.stride == 2 && stack.column_stride % 16 == 0) return WeightLayout::kColumns;
  return WeightLayout::kOther;
}

}  // namespace normkern
