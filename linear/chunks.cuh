// A chunk of a weight in fp32, in a format that is known only when the kernel runs.
#pragma once

#include "linear/scalars.cuh"

namespace normkern {

// The values of `count` codes from `column` on, which lie in one block and one group.
NORMKERN_DEVICE void decode_chunk(const Weight& weight, int64_t row, unsigned column, int count,
                                  float (&values)[kChunk]) {
  const int columns_in_byte = weight.four_bits() ? 2 : 1;
  const char* const bytes = weight.data + row * weight.stride + column / columns_in_byte;
  uint32_t words[2] = {};
  if (count == kChunk && reinterpret_cast<intptr_t>(bytes) % 4 == 0) {
    words[0] = reinterpret_cast<const uint32_t*>(bytes)[0];
    if (!weight.four_bits()) words[1] = reinterpret_cast<const uint32_t*>(bytes)[1];
  } else {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i * columns_in_byte < count) words[i / 4] |= uint8_t(bytes[i]) << i % 4 * 8;
    }
  }
  if (weight.four_bits()) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair pair = restored<E2M1Codes>(E2M1Codes::pair(words[0], i));
      values[i] = first_of(pair), values[i + 4] = second_of(pair);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair pair = restored<E4M3Codes>(E4M3Codes::pair(words[i / 2], i % 2));
      values[i / 2 * 4 + i % 2] = first_of(pair), values[i / 2 * 4 + i % 2 + 2] = second_of(pair);
    }
  }
}

NORMKERN_DEVICE float block_or_group_scale(const Weight& weight, int64_t row, unsigned column) {
  if (weight.scheme == Scheme::kFp8Groups) {
    const int64_t group = column >> weight.group_shift;
    return weight.scale[row * weight.scale_row_stride + group * weight.scale_group_stride];
  }
  if (!weight.block_scale) return 1.0f;
  const uint8_t code = weight.block_scales(row)[weight.block_offset(column >> weight.group_shift)];
  return weight.scheme == Scheme::kNvfp4 ? e4m3_value(code) : first_of(e8m0_pair(code));
}

}  // namespace normkern
