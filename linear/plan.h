// How a product is dealt to warps. Pure host code.
#pragma once

#include <algorithm>

#include "common/engine/plan.h"
#include "linear/linear.h"

namespace normkern {

struct ProductPlan {
  int row_tiles = 1;    // Of 16 rows, for each warp.
  int token_tiles = 1;  // Of 8 tokens.
  int splits = 1;       // The warps that share a group of rows.
  int row_groups = 1;   // In a block.
  int ahead = 2;
};

// In a block. A warp with more tokens needs more registers and more shared memory.
NORMKERN_ANYWHERE constexpr int most_warps(int token_tiles, bool aligned) {
  return token_tiles == 1 && aligned ? 16 : 8;
}

inline ProductPlan plan_product(const Product& product, bool aligned, const DeviceLimits& device) {
  const Weight& weight = product.weight;
  const int64_t tokens = product.tokens.count;
  ProductPlan plan;
  if (aligned) {
    plan.token_tiles = tokens <= 8 ? 1 : tokens <= 16 ? 2 : 4;
    // Two tiles share the loads of the tokens, but leave half as many warps.
    plan.row_tiles = tokens > 8 || weight.rows >= 64 * device.multiprocessors ? 2 : 1;
  }
  const int64_t warps =
      ceil_div(weight.rows, 16 * plan.row_tiles) * ceil_div(tokens, 8 * plan.token_tiles);
  const int steps = ceil_div(weight.width, weight.four_bits() ? 128 : 64);
  const int most = most_warps(plan.token_tiles, aligned);
  while (plan.splits < std::min(most, steps) && warps * plan.splits < 12 * device.multiprocessors) {
    plan.splits *= 2;
  }
  plan.row_groups = std::max(1, 4 / plan.splits);
  return plan;
}

}  // namespace normkern
