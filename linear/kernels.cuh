// Which kernels of the product exist.
#pragma once

#include "common/engine/launch.cuh"
#include "linear/product.cuh"

namespace normkern {

template <class Format, template <int> class ColumnsOf, int kRowTiles, int kTokenTiles>
bool launch_if_planned(const Product& product, const ProductPlan& plan, const Launcher& launcher) {
  if (plan.row_tiles != kRowTiles || plan.token_tiles != kTokenTiles) return false;
  const int64_t row_groups = round_up(product.weight.rows, kTileRows) / (16 * kRowTiles);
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

// Each is in a file of its own, so that they compile side by side.
void multiply_bf16(const Product&, const ProductPlan&, const Launcher&);
void multiply_fp16(const Product&, const ProductPlan&, const Launcher&);

}  // namespace normkern
