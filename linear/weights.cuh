// How each format's codes become pairs of bf16 values.
//
// A code's bits move to where its exponent ends at the end of bf16's. That value is too small by a
// fixed power of two, subnormal codes included, and one multiplication restores it.
#pragma once

#include "linear/linear.h"
#include "linear/pairs.cuh"

namespace normkern {

// Pair i of a word has its codes i and i + kPairs.
struct E2M1Codes {
  static constexpr int kPairs = 4;
  static constexpr int kTooSmallBy = 126;

  static NORMKERN_DEVICE Pair pair(uint32_t word, int i) {
    word >>= i / 2 * 8;
    // The product holds two copies of each code: one for its sign, and one for its other bits.
    const uint32_t copies = i % 2 ? (word & 0x00f000f0) * 0x104 : (word & 0x000f000f) * 0x1040;
    return copies & 0x81c081c0;
  }
};

struct E4M3Codes {
  static constexpr int kPairs = 2;
  static constexpr int kTooSmallBy = 120;

  static NORMKERN_DEVICE Pair pair(uint32_t word, int i) {
    word <<= (1 - i) * 8;
    const uint32_t magnitudes = word >> 4 & 0x07f007f0;
    // Only the NaN code carries into bit 11. It then gets the rest of bf16's exponent bits.
    const uint32_t nans = (magnitudes + 0x00100010) & 0x08000800;
    return (word & 0x80008000) | (nans * 15 + magnitudes);
  }
};

template <class Codes>
NORMKERN_DEVICE Pair restored(Pair pair) {
  return times(pair, pair_of_power(Codes::kTooSmallBy));
}

// Such a scale is bf16's exponent. With one more bit, 0 becomes 2^-127 and 255 a NaN.
NORMKERN_DEVICE Pair e8m0_pair(uint32_t code) {
  const bool is_extreme = ((code + 1) & 0xfe) == 0;
  return (code << 7 | is_extreme << 6) * 0x00010001u;
}

// A lane takes 16 bytes of a row at a time, and with them one word of scales. A format says where
// that word is, and what it does to a pair from word `word` of the four.
template <class CodesType>
struct Unscaled {
  using Codes = CodesType;
  using Factor = BFloat;  // The type of the pairs.
  static constexpr int kColumns = 4 * 2 * Codes::kPairs;
  static constexpr float kUnit = 1.0f;  // What a decoded 1 is worth.
  static constexpr bool kHasScales = false;
  static constexpr bool kScalesSums = false;  // The word gives a factor for a step's sums.

  static NORMKERN_DEVICE unsigned bytes_of(unsigned columns) { return columns / (kColumns / 16); }

  static NORMKERN_DEVICE const char* scales_of(const Weight&, int64_t row) { return nullptr; }

  // In bytes, within a run of four rows.
  static NORMKERN_DEVICE int64_t to_next_rows_scales(const Weight&) { return 0; }

  static NORMKERN_DEVICE int64_t scale_offset(const Weight&, unsigned column) { return 0; }

  // `columns` is how many of the lane's lie inside the row.
  template <bool kAligned>
  static NORMKERN_DEVICE uint32_t load_scales(const char* at, int columns) {
    return 0;
  }

  static NORMKERN_DEVICE Pair scaled(Pair pair, uint32_t scales, int word) {
    return restored<Codes>(pair);
  }

  static NORMKERN_DEVICE float factor_of_sums(uint32_t scales) { return 1.0f; }
};

using Fp8Rows = Unscaled<E4M3Codes>;

// The four lanes of a row take 64 columns in a step, and those lie in one group.
struct Fp8Groups : Unscaled<E4M3Codes> {
  static constexpr bool kHasScales = true;
  static constexpr bool kScalesSums = true;

  static NORMKERN_DEVICE const char* scales_of(const Weight& weight, int64_t row) {
    return reinterpret_cast<const char*>(weight.scale + row * weight.scale_row_stride);
  }

  static NORMKERN_DEVICE int64_t to_next_rows_scales(const Weight& weight) {
    return weight.scale_row_stride * sizeof(float);
  }

  static NORMKERN_DEVICE int64_t scale_offset(const Weight& weight, unsigned column) {
    return (column >> weight.group_shift) * weight.scale_group_stride * sizeof(float);
  }

  template <bool kAligned>
  static NORMKERN_DEVICE uint32_t load_scales(const char* at, int) {
    return *reinterpret_cast<const uint32_t*>(at);
  }

  static NORMKERN_DEVICE float factor_of_sums(uint32_t scales) { return bit_cast<float>(scales); }
};

template <class Codes, int kBlock>
struct BlockScaled : Unscaled<Codes> {
  static constexpr bool kHasScales = true;

  static NORMKERN_DEVICE const char* scales_of(const Weight& weight, int64_t row) {
    return weight.block_scales(row);
  }

  static NORMKERN_DEVICE int64_t to_next_rows_scales(const Weight& weight) {
    return weight.swizzled ? 16 : weight.block_row_stride;
  }

  static NORMKERN_DEVICE int64_t scale_offset(const Weight& weight, unsigned column) {
    return weight.block_offset(column / kBlock);
  }
};

struct Nvfp4 : BlockScaled<E2M1Codes, 16> {
  // A scale times 2^126 could overflow. This leaves room for the largest, 448.
  static constexpr int kHeadroom = 9;
  static constexpr float kUnit = 1 << kHeadroom;

  template <bool kAligned>
  static NORMKERN_DEVICE uint32_t load_scales(const char* at, int columns) {
    if (kAligned) return *reinterpret_cast<const uint16_t*>(at);
    return uint8_t(at[0]) | (columns > 16 ? uint8_t(at[1]) << 8 : 0);
  }

  static NORMKERN_DEVICE Pair scaled(Pair pair, uint32_t scales, int word) {
    const Pair both = restored<E4M3Codes>(E4M3Codes::pair(__byte_perm(scales, 0, 0x1404), 1));
    const Pair factors = times(both, pair_of_power(Codes::kTooSmallBy - kHeadroom));
    return times(pair, __byte_perm(factors, 0, word < 2 ? 0x1010 : 0x3232));
  }
};

template <class Codes>
struct Mx : BlockScaled<Codes, 32> {
  template <bool kAligned>
  static NORMKERN_DEVICE uint32_t load_scales(const char* at, int) {
    return uint8_t(*at);
  }

  static NORMKERN_DEVICE Pair scaled(Pair pair, uint32_t scale, int word) {
    return times(restored<Codes>(pair), e8m0_pair(scale));
  }
};

// Calls `launch` with a value of the weight's format.
template <class Launch>
void with_format(const Weight& weight, Launch launch) {
  switch (weight.scheme) {
    case Scheme::kFp8Static:
    case Scheme::kFp8Rows:
      return launch(Fp8Rows());
    case Scheme::kFp8Groups:
      return launch(Fp8Groups());
    case Scheme::kNvfp4:
      return launch(Nvfp4());
    case Scheme::kMxfp8:
      return launch(Mx<E4M3Codes>());
    case Scheme::kMxfp4:
      return launch(Mx<E2M1Codes>());
  }
}

}  // namespace normkern
