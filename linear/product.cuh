// The one loop of the product. It reads the weight as `quantize` wrote it, once.
//
// The weight's rows are the tensor cores' larger operand, so a tile wastes little on one token.
// Four lanes share a row and take 16 bytes of it each, which makes a step. The warps of a block
// take a row's steps in turn, and add up their sums in a fixed order.
#pragma once

#include "linear/plan.h"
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
    const int count = columns / (Format::kColumns / 16);
    if (kAligned || (count >= 16 && reinterpret_cast<intptr_t>(bytes) % 16 == 0)) {
      const uint4 vector = load_once(bytes);
      words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i) words[i / 4] |= i < count ? uint8_t(bytes[i]) << i % 4 * 8 : 0;
    }
    scales = Format::template load_scales<kAligned>(scale, columns);
  }

  NORMKERN_DEVICE Pair pair(int word, int i) const {
    return Format::scaled(Format::Codes::pair(words[word], i), scales, word);
  }
};

template <class Format, class Columns, int kRowTiles, int kTokenTiles>
struct WarpProduct {
  static constexpr int kRows = 2 * kRowTiles;  // Of each lane.
  static constexpr int kSums = 4 * kRowTiles * kTokenTiles;
  static constexpr int kStep = 4 * Format::kColumns;
  // Tensor cores truncate their sums. For fp32's accuracy each step's are added outside them.
  static constexpr bool kAddsBySteps = Format::kScalesSums || !Columns::kAligned;

  // With more tokens there are no registers for those of the next step.
  static constexpr bool kLoadsTokensAhead = kTokenTiles <= 2 && Columns::kAligned;

  struct Step {
    Coded<Format> rows[kRows];
    Columns columns[kTokenTiles];
  };

  const Product& product;
  int64_t first_row, first_token;
  const char *codes[kRows], *scales[kRows], *tokens[kTokenTiles];
  Sums sums[kRowTiles][kTokenTiles];

  // A lane's rows are 32 apart, since their swizzled scales then lie side by side.
  NORMKERN_DEVICE WarpProduct(const Product& product, int64_t row_group, int64_t token_group)
      : product(product), first_token(token_group * 8 * kTokenTiles) {
    constexpr int kGroupsInTile = kTileRows / (8 * kRows);
    const int inside = row_group % kGroupsInTile, lane_group = threadIdx.x / 4;
    first_row = row_group / kGroupsInTile * kTileRows + inside / 4 * 32 * kRows + inside % 4 * 8 +
                lane_group;
    // Rows and tokens past the end repeat the last, and their sums are dropped.
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = min(first_row + 32 * i, product.weight.rows - 1);
      codes[i] = kept(product.weight.data + row * product.weight.stride);
      scales[i] = Format::kHasScales ? kept(Format::scales_of(product.weight, row)) : nullptr;
    }
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      const int64_t token = min(first_token + 8 * i + lane_group, product.tokens.count - 1);
      tokens[i] = kept(product.tokens.data + token * product.tokens.stride);
    }
  }

  static NORMKERN_DEVICE unsigned byte_of(unsigned column) {
    return column / (Format::kColumns / 16);
  }

  NORMKERN_DEVICE void prefetch(unsigned column) const {
    if (column >= product.weight.width) return;
#pragma unroll
    for (const char* row : codes) prefetch_to_l2(row + byte_of(column));
  }

  NORMKERN_DEVICE void prefetch_row_scales() const {
    const int64_t row = min(first_row + threadIdx.x % kRows * 32, product.weight.rows - 1);
    if (const float* const scale = product.weight.row_scale(row)) prefetch_to_l2(scale);
  }

  NORMKERN_DEVICE Step load(unsigned column) const {
    Step step;
    const int columns = product.weight.width - int(column);
    const int64_t offset = Format::scale_offset(product.weight, column);
    if (columns > 0) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        step.rows[i].template load<Columns::kAligned>(codes[i] + byte_of(column),
                                                      scales[i] + offset, columns);
      }
    }
    if (kLoadsTokensAhead) load_tokens(step, column);
    return step;
  }

  NORMKERN_DEVICE void load_tokens(Step& step, unsigned column) const {
    if (column >= product.weight.width) return;
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) step.columns[i].load(product, tokens[i], column);
  }

  NORMKERN_DEVICE void add(const Step& step) {
    if constexpr (kAddsBySteps) {
      Sums partial[kRowTiles][kTokenTiles];
      multiply(step, partial);
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        const int tile = i / 4 / kTokenTiles, token_tile = i / 4 % kTokenTiles;
        const uint32_t scale = step.rows[2 * tile + i % 4 / 2].scales;
        sums[tile][token_tile].at[i % 4] += partial[tile][token_tile].at[i % 4] *
                                            (Format::kScalesSums ? bit_cast<float>(scale) : 1.0f);
      }
    } else {
      multiply(step, sums);
    }
  }

  static NORMKERN_DEVICE void multiply(const Step& step, Sums (&to)[kRowTiles][kTokenTiles]) {
    constexpr int kPairs = Format::Codes::kPairs;
#pragma unroll
    for (int index = 0; index < 4 * kPairs; index += 2) {
      const int word = index / kPairs, i = index % kPairs, column = 2 * kPairs * word + i;
      uint4 weights[kRowTiles];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        const auto &upper = step.rows[2 * tile], &lower = step.rows[2 * tile + 1];
        weights[tile] = {upper.pair(word, i), lower.pair(word, i), upper.pair(word, i + 1),
                         lower.pair(word, i + 1)};
      }
#pragma unroll
      for (int token_tile = 0; token_tile < kTokenTiles; ++token_tile) {
        Pair first[Columns::kTerms], second[Columns::kTerms];
        step.columns[token_tile].terms(column, column + kPairs, first);
        step.columns[token_tile].terms(column + 1, column + 1 + kPairs, second);
#pragma unroll
        for (int j = 0; j < kRowTiles * Columns::kTerms; ++j) {
          const int tile = j % kRowTiles, term = j / kRowTiles;
          to[tile][token_tile] =
              multiply_add(weights[tile], first[term], second[term], to[tile][token_tile]);
        }
      }
    }
  }

  // The warps that share rows post their sums. Each then adds up and stores some of them.
  NORMKERN_DEVICE void store() const {
    const int splits = blockDim.y;
    float* const posts = reinterpret_cast<float*>(dynamic_shared_memory()) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      posts[(threadIdx.y * kSums + i) * kWarp] =
          sums[i / 4 / kTokenTiles][i / 4 % kTokenTiles].at[i % 4];
    }
    __syncthreads();
    for (int i = threadIdx.y; i < kSums; i += splits) {
      const int64_t row = first_row + 32 * (i / 4 / kTokenTiles * 2 + i % 4 / 2);
      const int64_t token = first_token + i / 4 % kTokenTiles * 8 + threadIdx.x % 4 * 2 + i % 2;
      if (row >= product.weight.rows || token >= product.tokens.count) continue;
      const RowResults results(product, row);
      float sum = 0.0f;
      for (int split = 0; split < splits; ++split) sum += posts[(split * kSums + i) * kWarp];
      results.store(token, sum * Format::kUnit);
    }
  }
};

// Left to itself the compiler may aim at two blocks on a multiprocessor, and spill to get there.
template <class Format>
#if __CUDA_ARCH__ >= 1200
constexpr bool kAimsAtOneBlock = true;
#else
constexpr bool kAimsAtOneBlock = Format::kScalesSums;
#endif

// A block's warps lie along y. Neighbouring blocks take the same rows for other tokens, so that all
// but the first find them in L2.
template <class Format, class Columns, int kRowTiles, int kTokenTiles>
__global__ void __launch_bounds__(most_warps(kTokenTiles, Columns::kAligned) * kWarp,
                                  kAimsAtOneBlock<Format>)
    product_kernel(const __grid_constant__ Product product, unsigned token_groups) {
  using Warp = WarpProduct<Format, Columns, kRowTiles, kTokenTiles>;
  Warp warp(product, blockIdx.x / token_groups, blockIdx.x % token_groups);
  const unsigned turn = blockDim.y * Warp::kStep, own = threadIdx.x % 4 * Format::kColumns;
  unsigned start = threadIdx.y * Warp::kStep;
  warp.prefetch(start + own);
  warp.prefetch(start + own + turn);
  if (threadIdx.y == 0) warp.prefetch_row_scales();
  wait_for_previous_kernel();
  let_next_kernel_start();

  // The next step is on its way while this one is multiplied.
  const auto advance = [&](typename Warp::Step& step, typename Warp::Step& next) {
    if (start >= product.weight.width) return false;
    if (!Warp::kLoadsTokensAhead) warp.load_tokens(step, start + own);
    start += turn;
    next = warp.load(start + own);
    warp.add(step);
    return true;
  };
  typename Warp::Step even = warp.load(start + own), odd;
  while (advance(even, odd) && advance(odd, even)) continue;
  warp.store();
}

}  // namespace normkern
