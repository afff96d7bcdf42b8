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

inline ProductPlan plan_product(const Product& product, bool aligned, const DeviceLimits& device) {
  const Weight& weight = product.weight;
  const int64_t tokens = product.tokens.count, processors = device.multiprocessors;
  const auto blocks = [&](const ProductPlan& plan) {
    return ceil_div(weight.rows, 16 * plan.row_tiles) * ceil_div(tokens, 8 * plan.token_tiles);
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
  const int64_t enough_warps = 16 / plan.row_tiles * processors;
  while (plan.splits < most && (plan.splits < 4 || blocks(plan) * plan.splits < enough_warps)) {
    plan.splits *= 2;
  }
  return plan;
}

}  // namespace normkern
