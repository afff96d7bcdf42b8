// How a product is dealt to warps. Pure host code.
#pragma once

#include <algorithm>

#include "common/engine/plan.h"
#include "linear/linear.h"

namespace normkern {

struct ProductPlan {
  int row_tiles = 1;    // Of 16 rows, for each warp.
  int token_tiles = 1;  // Of 8 tokens.
  int splits = 1;       // The warps of a block, which share those rows.
};

// In a block. A warp with more tokens needs more registers and more shared memory.
NORMKERN_ANYWHERE constexpr int most_warps(int token_tiles, bool aligned) {
  return token_tiles == 1 && aligned ? 16 : 8;
}

// How many blocks of `row_tiles` tiles take the layer's rows. In a gate, half of each is `up`'s.
NORMKERN_ANYWHERE int64_t row_groups_of(const Product& product, int layer, int row_tiles) {
  const int64_t rows = round_up(product.layers[layer].weight.rows, kTileRows);
  return product.is_gated ? (layer == 0) * rows / (8 * row_tiles) : rows / (16 * row_tiles);
}

// The warps of each block: enough to keep the GPU's memory busy, and no more than there are steps.
inline int plan_splits(int64_t blocks, int row_tiles, int least, int most,
                       const DeviceLimits& device) {
  const int64_t enough_warps = 16 / row_tiles * device.multiprocessors;
  int splits = 1;
  while (splits < most && (splits < least || blocks * splits < enough_warps)) splits *= 2;
  return splits;
}

inline ProductPlan plan_product(const Product& product, bool aligned, const DeviceLimits& device) {
  const Weight& weight = product.first_weight();
  int64_t rows = 0;
  for (int layer = 0; layer < product.count; ++layer) rows += product.layers[layer].weight.rows;
  const int64_t tokens = product.tokens.count, processors = device.multiprocessors;
  const auto blocks = [&](const ProductPlan& plan) {
    return ceil_div(rows, 16 * plan.row_tiles) * ceil_div(tokens, 8 * plan.token_tiles);
  };
  // Larger tiles share more loads and more decoding, as long as enough blocks are left for
  // each multiprocessor. The numbers come from a sweep on an H200.
  const auto leaves = [&](const ProductPlan& plan, double for_each) {
    return aligned && blocks(plan) >= for_each * processors;
  };
  ProductPlan plan;
  if (tokens > 16 && leaves({2, 4}, weight.four_bits() ? 0.9 : 4)) {
    plan = {2, 4};
  } else if (tokens > 8 && leaves({2, 2}, weight.four_bits() ? 0.4 : 0.75)) {
    plan = {2, 2};
  } else if (tokens <= 8 && weight.four_bits() && leaves({2, 1}, 0.75)) {
    plan = {2, 1};
  }
  const int steps = ceil_div(weight.width, weight.four_bits() ? 128 : 64);
  const int most = std::min(steps, most_warps(plan.token_tiles, aligned));
  plan.splits = plan_splits(blocks(plan), plan.row_tiles, 4, most, device);
  return plan;
}

// A block of the kernel in tiles.
constexpr int kBlockTokens = 128, kBlockRows = 256, kBlockThreads = 256;

// fp16 lacks the range of MX scales.
inline bool decodes_exactly(const Weight& weight, TokenType type) {
  return type == TokenType::kBFloat16 ||
         (type == TokenType::kFloat16 && weight.scheme <= Scheme::kNvfp4);
}

// Whether the kernels can read every operand in 16-byte vectors.
inline bool is_aligned(const Product& product) {
  const TokenType type = product.tokens.type;
  const bool has_kernel = type == TokenType::kFloat8
                              ? product.first_weight().scheme <= Scheme::kFp8Rows
                              : type != TokenType::kFloat32;
  bool aligned = has_kernel && product.tokens.aligned();
  for (int i = 0; i < product.count; ++i) aligned &= product.layers[i].weight.aligned();
  return aligned;
}

// The counts of tokens from which the kernel in tiles takes over, and then PyTorch's matmul.
struct Crossovers {
  int tiles, matmul;
};
constexpr Crossovers kOfSmallWeights = {104, 104};

// The tiles' second launch costs a small weight more than they gain. From a sweep on an H200.
inline Crossovers crossovers_of(const Weight& weight, const DeviceLimits& device) {
  const int64_t values_for_each = weight.rows * weight.width / device.multiprocessors;
  if (values_for_each >= 1 << 18) return {17, 257};
  return values_for_each >= 1 << 16 ? Crossovers{33, 129} : kOfSmallWeights;
}

inline bool suits_tiles(const Product& product, const DeviceLimits& device) {
  const Tokens& tokens = product.tokens;
  const Weight& weight = product.first_weight();
  const bool fits_grid = ceil_div(tokens.count, kBlockTokens) <= UINT16_MAX;
  return tokens.count >= crossovers_of(weight, device).tiles && product.count == 1 && fits_grid &&
         device.multiplies_bf16 && decodes_exactly(weight, tokens.type) && is_aligned(product);
}

// The columns of each block, when as many share a row as there is room for on the GPU.
inline int plan_part_columns(int64_t blocks, int width, const DeviceLimits& device) {
  constexpr int kLongestStep = 128;
  const int parts = std::max<int64_t>(device.multiprocessors / blocks, 1);
  return std::max(round_up(ceil_div(width, parts), kLongestStep), 2 * kLongestStep);
}

}  // namespace normkern
