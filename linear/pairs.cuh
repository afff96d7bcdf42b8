// Two bf16 values in a word, which is what the tensor cores multiply.
//
// Every code of every format is exact in bf16, also under its block scale. So one instruction
// serves them all, and an input with more significant bits is split into several bf16 terms.
#pragma once

#include "common/engine/chunk.cuh"
#include "common/engine/hardware.cuh"

namespace normkern {

using Pair = uint32_t;

constexpr Pair pair_of_power(int exponent) { return uint32_t(127 + exponent) * 0x00800080u; }

NORMKERN_DEVICE float first_of(Pair pair) { return bit_cast<float>(pair << 16); }
NORMKERN_DEVICE float second_of(Pair pair) { return bit_cast<float>(pair & 0xffff0000u); }

// Drops the low 16 bits of each.
NORMKERN_DEVICE Pair truncated(float first, float second) {
  return __byte_perm(bit_cast<uint32_t>(first), bit_cast<uint32_t>(second), 0x7632);
}

// For products that are exact. Subnormal factors count.
NORMKERN_DEVICE Pair times(Pair a, Pair b) {
#if __CUDA_ARCH__ >= 800
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));
  return a;
#else
  return truncated(first_of(a) * first_of(b), second_of(a) * second_of(b));
#endif
}

// A lane's part of a tile of 16 weight rows by 8 tokens. Lane 4g + t has rows g and g + 8, each for
// tokens 2t and 2t + 1.
struct Sums {
  float at[4] = {};
};

// Lane 4g + t brings four columns of rows g and g + 8, as `a` = {row g, row g + 8, row g, row g +
// 8}, and the same four of token g. Any four will do, since the tile adds them all up.
#if __CUDA_ARCH__ >= 800
template <class Factor = BFloat>
NORMKERN_DEVICE Sums multiply_add(uint4 a, Pair b0, Pair b1, Sums sums) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  return sums;
}

// For pairs of fp16 values, which only a weight in fp16 needs.
template <>
NORMKERN_DEVICE Sums multiply_add<Half>(uint4 a, Pair b0, Pair b1, Sums sums) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
  return sums;
}
#else
template <class Factor = BFloat>
static __device__ __noinline__ Sums multiply_add(uint4 a, Pair b0, Pair b1, Sums sums) {
  static_assert(std::is_same_v<Factor, BFloat>);
  const int lane = threadIdx.x;
  const auto dot = [](Pair x, Pair y) {
    return fmaf(first_of(x), first_of(y), second_of(x) * second_of(y));
  };
  for (int part = 0; part < 4; ++part) {
    const auto of_rows = [&](Pair own) { return __shfl_sync(~0u, own, lane / 4 * 4 + part); };
    const uint4 rows = {of_rows(a.x), of_rows(a.y), of_rows(a.z), of_rows(a.w)};
#pragma unroll
    for (int token = 0; token < 2; ++token) {
      const int source = (lane % 4 * 2 + token) * 4 + part;
      const Pair x0 = __shfl_sync(~0u, b0, source), x1 = __shfl_sync(~0u, b1, source);
      sums.at[token] += dot(rows.x, x0) + dot(rows.z, x1);
      sums.at[token + 2] += dot(rows.y, x0) + dot(rows.w, x1);
    }
  }
  return sums;
}
#endif

}  // namespace normkern
