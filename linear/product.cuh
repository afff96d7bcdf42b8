// The loop of the product for a few tokens. It reads the weight as `quantize` wrote it, once.
//
// The weight's rows are the tensor cores' larger operand, so a tile wastes little on one token.
// Four lanes share a row and take 16 bytes of it each, which makes a step. The warps of a block
// take a row's steps in turn, and add up their sums in a fixed order.
#pragma once

#include "linear/tokens.cuh"

namespace normkern {

// Weights are read once, so they should not push the tokens out of L1.
NORMKERN_DEVICE uint4 load_once(const char* address) {
  uint4 vector;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.x), "=r"(vector.y), "=r"(vector.z), "=r"(vector.w)
               : "l"(address));
  return vector;
}

NORMKERN_DEVICE const char* kept(const char* address) {
  return in_global_memory(computed_now(const_cast<char*>(address)));
}

// A lane's part of one row in one step. Past the row's end it is all zeros.
template <class Format>
struct Coded {
  uint32_t words[4] = {};
  uint32_t scales = 0;

  // `columns` is how many are left in the row.
  template <bool kAligned>
  NORMKERN_DEVICE void load(const char* bytes, const char* scale, int columns) {
    const int count = Format::bytes_of(columns);
    if (kAligned || (count >= 16 && reinterpret_cast<intptr_t>(bytes) % 16 == 0)) {
      const uint4 vector = load_once(bytes);
      words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i) words[i / 4] |= i < count ? uint8_t(bytes[i]) << i % 4 * 8 : 0;
    }
    scales = Format::template load_scales<kAligned>(scale, columns);
  }

  static constexpr int kPairs = Format::Codes::kPairs;  // In a word.

  // It has the columns `column_of(index)` and `kPairs` after that.
  NORMKERN_DEVICE Pair pair(int index) const {
    const int word = index / kPairs;
    return Format::scaled(Format::Codes::pair(words[word], index % kPairs), scales, word);
  }

  static NORMKERN_DEVICE int column_of(int index) { return index + index / kPairs * kPairs; }
};

struct WeightRow {
  const Weight& weight;
  int64_t row;
};

// A lane has two rows of each row tile, and loads one token of each token tile.
template <class Format, class Columns, int kRowTiles, int kTokenTiles>
struct WarpProduct {
  static constexpr int kRows = 2 * kRowTiles;
  static constexpr int kColumns = Format::kColumns;  // Of each lane in a step.
  // Tensor cores truncate their sums. For fp32's accuracy each step's are added outside them.
  static constexpr bool kAddsBySteps = Format::kScalesSums || !Columns::kAligned;
  // With more tokens there are no registers for those of the next step.
  static constexpr bool kLoadsTokensAhead = kTokenTiles <= 2 && Columns::kAligned;

  struct Step {
    Coded<Format> rows[kRows];
    Columns columns[kTokenTiles];
  };

  const Tokens& input;
  const Weight& layout;  // Its scales lie as those of every row do.
  const char *codes[kRows], *scales[kRows], *tokens[kTokenTiles];
  Sums sums[kRowTiles][kTokenTiles];

  template <class RowOf, class TokenOf>
  NORMKERN_DEVICE WarpProduct(const Tokens& input, const Weight& layout, RowOf row_of,
                              TokenOf token_of)
      : input(input), layout(layout) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const WeightRow own = row_of(i);
      codes[i] = kept(own.weight.data + own.row * own.weight.stride);
      scales[i] = Format::kHasScales ? kept(Format::scales_of(own.weight, own.row)) : nullptr;
    }
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) tokens[i] = kept(input.data + token_of(i) * input.stride);
  }

  NORMKERN_DEVICE void prefetch(unsigned column) const {
    if (column >= input.width) return;
#pragma unroll
    for (const char* row : codes) prefetch_to_l2(row + Format::bytes_of(column));
  }

  NORMKERN_DEVICE Step load(unsigned column) const {
    Step step;
    const int columns = input.width - int(column);
    const int64_t offset = Format::scale_offset(layout, column);
    if (columns > 0) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        step.rows[i].template load<Columns::kAligned>(codes[i] + Format::bytes_of(column),
                                                      scales[i] + offset, columns);
      }
    }
    if (kLoadsTokensAhead) load_tokens(step, column);
    return step;
  }

  NORMKERN_DEVICE void load_tokens(Step& step, unsigned column) const {
    if (column >= input.width) return;
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) step.columns[i].load(input, tokens[i], column);
  }

  NORMKERN_DEVICE void add(const Step& step) {
    if constexpr (kAddsBySteps) {
      Sums partial[kRowTiles][kTokenTiles];
      multiply(step, partial);
#pragma unroll
      for (int i = 0; i < 4 * kRowTiles * kTokenTiles; ++i) {
        const int tile = i / 4 / kTokenTiles, token_tile = i / 4 % kTokenTiles;
        const float factor = Format::factor_of_sums(step.rows[2 * tile + i % 4 / 2].scales);
        sums[tile][token_tile].at[i % 4] += partial[tile][token_tile].at[i % 4] * factor;
      }
    } else {
      multiply(step, sums);
    }
  }

  static NORMKERN_DEVICE void multiply(const Step& step, Sums (&to)[kRowTiles][kTokenTiles]) {
    constexpr int kPairs = Coded<Format>::kPairs;
#pragma unroll
    for (int index = 0; index < 4 * kPairs; index += 2) {
      uint4 weights[kRowTiles];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        const auto &upper = step.rows[2 * tile], &lower = step.rows[2 * tile + 1];
        weights[tile] = {upper.pair(index), lower.pair(index), upper.pair(index + 1),
                         lower.pair(index + 1)};
      }
#pragma unroll
      for (int token_tile = 0; token_tile < kTokenTiles; ++token_tile) {
        Pair terms[2][Columns::kTerms];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int column = Coded<Format>::column_of(index + i);
          step.columns[token_tile].terms(column, column + kPairs, terms[i]);
        }
#pragma unroll
        for (int j = 0; j < kRowTiles * Columns::kTerms; ++j) {
          const int tile = j % kRowTiles, term = j / kRowTiles;
          to[tile][token_tile] = multiply_add<typename Format::Factor>(
              weights[tile], terms[0][term], terms[1][term], to[tile][token_tile]);
        }
      }
    }
  }
};

// Runs a warp's steps, from the wait for the previous kernel on. A block's warps lie along y.
template <class Warp>
NORMKERN_DEVICE void add_all_steps(Warp& warp) {
  constexpr int kStep = 4 * Warp::kColumns;
  const unsigned turn = blockDim.y * kStep, own = threadIdx.x % 4 * Warp::kColumns;
  unsigned start = threadIdx.y * kStep;
  warp.prefetch(start + own);
  warp.prefetch(start + own + turn);
  wait_for_previous_kernel();
  let_next_kernel_start();

  // The next step is on its way while this one is multiplied.
  const auto advance = [&](typename Warp::Step& step, typename Warp::Step& next) {
    if (start >= warp.input.width) return false;
    if constexpr (!Warp::kLoadsTokensAhead) warp.load_tokens(step, start + own);
    start += turn;
    next = warp.load(start + own);
    warp.add(step);
    return true;
  };
  typename Warp::Step even = warp.load(start + own), odd;
  while (advance(even, odd) && advance(odd, even)) continue;
}

// Left to itself the compiler may aim at two blocks on a multiprocessor, and spill to get there.
template <class Format>
constexpr bool kAimsAtOneBlock = kIsSm12x || Format::kScalesSums;

}  // namespace normkern
