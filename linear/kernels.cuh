// Which kernels of the product exist.
#pragma once

#include "common/engine/launch.cuh"
#include "linear/layers.cuh"

namespace normkern {

template <class Format, template <int> class ColumnsOf, int kRowTiles, int kTokenTiles>
bool launch_if_planned(const Product& product, const ProductPlan& plan, const Launcher& launcher) {
  if (plan.row_tiles != kRowTiles || plan.token_tiles != kTokenTiles) return false;
  int64_t row_groups = 0;
  for (int i = 0; i < product.count; ++i) row_groups += row_groups_of(product, i, kRowTiles);
  const int64_t token_groups = ceil_div(product.tokens.count, 8 * kTokenTiles);
  const int64_t blocks = row_groups * token_groups;
  if (blocks > INT_MAX) throw std::invalid_argument("input has too many rows for one launch");
  launcher.kernel(product_kernel<Format, ColumnsOf<Format::kColumns>, kRowTiles, kTokenTiles>,
                  dim3(blocks), dim3(kWarp, plan.splits), 1,
                  plan.splits * kWarp * kRowTiles * kTokenTiles * sizeof(Sums), product,
                  static_cast<unsigned>(token_groups));
  return true;
}

template <class Format, template <int> class Columns>
bool launch_aligned(const Product& product, const ProductPlan& plan, const Launcher& launcher) {
  if constexpr (Format::kColumns == 32) {  // Only codes of four bits gain from this one.
    if (launch_if_planned<Format, Columns, 2, 1>(product, plan, launcher)) return true;
  }
  return launch_if_planned<Format, Columns, 1, 1>(product, plan, launcher) ||
         launch_if_planned<Format, Columns, 2, 2>(product, plan, launcher) ||
         launch_if_planned<Format, Columns, 2, 4>(product, plan, launcher);
}

// Each is in a file of its own, so that they compile side by side.
void multiply_bf16(const Product&, const ProductPlan&, const Launcher&);
void multiply_fp16(const Product&, const ProductPlan&, const Launcher&);
void multiply_in_tiles_bf16(const Product&, const Launcher&);
void multiply_in_tiles_fp16(const Product&, const Launcher&);

}  // namespace normkern
