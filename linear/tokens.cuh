// A lane's columns of one token, and the bf16 pairs whose sum they are.
#pragma once

#include <cuda_fp16.h>

#include "linear/scalars.cuh"
#include "linear/weights.cuh"

namespace normkern {

// Each term takes the next eight significant bits. An infinity leaves a NaN in the second.
template <int kTerms>
NORMKERN_DEVICE void split(float first, float second, Pair (&terms)[kTerms]) {
#pragma unroll
  for (Pair& term : terms) {
    term = truncated(first, second);
    first -= first_of(term);
    second -= second_of(term);
  }
}

// The compiler would otherwise move the load down to its first use, and then wait for it there.
NORMKERN_DEVICE uint4 load_now(const uint4* address) {
  uint4 vector;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "l"(address));
  return vector;
}

// For rows that consist of 16-byte vectors. Columns that are not loaded are zero.
template <int kColumns, int kBytes>
struct AlignedColumns {
  static constexpr bool kAligned = true;
  uint32_t words[kColumns * kBytes / 4] = {};

  NORMKERN_DEVICE void load(const Tokens&, const char* token, unsigned column) {
    const auto* const vectors = reinterpret_cast<const uint4*>(token + column * kBytes);
#pragma unroll
    for (int i = 0; i < kColumns * kBytes / 16; ++i) {
      const uint4 vector = load_now(vectors + i);
      words[4 * i] = vector.x, words[4 * i + 1] = vector.y;
      words[4 * i + 2] = vector.z, words[4 * i + 3] = vector.w;
    }
  }
};

// `terms` gives those of columns `first` and `second`, which are both even or both odd.
template <int kColumns>
struct Bf16Columns : AlignedColumns<kColumns, 2> {
  static constexpr int kTerms = 1;

  NORMKERN_DEVICE void terms(int first, int second, Pair (&to)[kTerms]) const {
    to[0] =
        __byte_perm(this->words[first / 2], this->words[second / 2], first % 2 ? 0x7632 : 0x5410);
  }
};

template <int kColumns>
struct Fp16Columns : AlignedColumns<kColumns, 2> {
  static constexpr int kTerms = 2;

  NORMKERN_DEVICE void terms(int first, int second, Pair (&to)[kTerms]) const {
    const auto value = [&](int column) {
      return __half2float(__ushort_as_half(this->words[column / 2] >> column % 2 * 16));
    };
    split(value(first), value(second), to);
  }
};

// Only beside FP8 weights, whose pairs are made of the same columns.
template <int kColumns>
struct Fp8Columns : AlignedColumns<kColumns, 1> {
  static constexpr int kTerms = 1;

  NORMKERN_DEVICE void terms(int first, int, Pair (&to)[kTerms]) const {
    to[0] = restored<E4M3Codes>(E4M3Codes::pair(this->words[first / 4], first % 2));
  }
};

// The last resort: any dtype, width and alignment.
template <int kColumns>
struct AnyColumns {
  static constexpr bool kAligned = false;
  static constexpr int kTerms = 3;
  float values[kColumns] = {};

  NORMKERN_DEVICE void load(const Tokens& tokens, const char* token, unsigned column) {
    const TokenType type = tokens.type;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      if (column + i >= tokens.width) continue;
      values[i] = type == TokenType::kFloat8 ? e4m3_value(token[column + i])
                                             : read(token, column + i, static_cast<DType>(type));
    }
  }

  NORMKERN_DEVICE void terms(int first, int second, Pair (&to)[kTerms]) const {
    split(values[first], values[second], to);
  }
};

}  // namespace normkern
