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

// How many warps a multiprocessor has registers for, in the kernels for bf16 tokens on sm_90.
inline int resident_warps(const ProductPlan& plan, bool four_bits) {
  if (plan.token_tiles == 4) return four_bits ? 8 : 12;
  if (plan.token_tiles == 2) return four_bits ? 12 : 16;
  return plan.row_tiles == 2 ? 16 : four_bits ? 24 : 32;
}

inline int steps_in_row(const Weight& weight) {
  return ceil_div(weight.width, weight.four_bits() ? 128 : 64);
}

// The time of the busiest multiprocessor, in arbitrary units. Its weights are fitted to an H200.
inline int64_t cost_of(const ProductPlan& plan, const Product& product,
                       const DeviceLimits& device) {
  const bool four_bits = product.first_weight().four_bits();
  const int steps = steps_in_row(product.first_weight());
  int64_t rows = 0;
  for (int layer = 0; layer < product.count; ++layer) rows += product.layers[layer].weight.rows;
  const int64_t blocks = ceil_div(
      ceil_div(rows, 16 * plan.row_tiles) * ceil_div(product.tokens.count, 8 * plan.token_tiles),
      device.multiprocessors);
  // Larger tiles load less in total, since each load of a step meets more of the other operand.
  const int loads_in_step = 2 * plan.row_tiles + (four_bits ? 2 : 1) * plan.token_tiles;
  // A warp waits for memory in each of its steps, and then for the sums of the other warps.
  const int latency = 8 * ceil_div(steps, plan.splits) + plan.splits;
  const int64_t waves = ceil_div(blocks, resident_warps(plan, four_bits) / plan.splits);
  return blocks * steps * loads_in_step + waves * latency;
}

// Whether kernels.cuh has that kernel, and the tokens reach into the second half of its tiles.
inline bool is_candidate(const ProductPlan& plan, const Product& product, bool aligned) {
  if (plan.row_tiles == 1) return true;
  return aligned && (plan.token_tiles == 1 ? product.first_weight().four_bits()
                                           : product.tokens.count > 4 * plan.token_tiles);
}

inline ProductPlan plan_product(const Product& product, bool aligned, const DeviceLimits& device) {
  // The cost would give a large weight fewer than four warps to a row, but that measured slower.
  const int least = steps_in_row(product.first_weight()) > 2 ? 4 : 1;
  ProductPlan best;
  int64_t lowest = INT64_MAX;
  for (ProductPlan plan : {ProductPlan{1, 1}, {2, 1}, {2, 2}, {2, 4}}) {
    if (!is_candidate(plan, product, aligned)) continue;
    const int most = most_warps(plan.token_tiles, aligned);
    for (plan.splits = least; plan.splits <= most; plan.splits *= 2) {
      if (const int64_t cost = cost_of(plan, product, device); cost < lowest)
        best = plan, lowest = cost;
    }
  }
  return best;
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
