// The kernel for one layer, for up to three side by side, or for a gate and its `up`.
#pragma once

#include "activation/gating.cuh"
#include "linear/plan.h"
#include "linear/product.cuh"

namespace normkern {

// Which rows and tokens a lane has. Those past the end repeat the last, and their sums are dropped.
template <int kRowTiles, int kTokenTiles>
struct LanePlaces {
  const Product& product;
  int first_layer = 0;
  int64_t first_row, first_token;

  // Neighbouring blocks take the same rows for other tokens, so that all but the first find them
  // in L2. A lane's rows are 32 apart, since their swizzled scales then lie side by side.
  NORMKERN_DEVICE LanePlaces(const Product& product, unsigned token_groups)
      : product(product), first_token(int64_t{blockIdx.x % token_groups} * 8 * kTokenTiles) {
    unsigned group = blockIdx.x / token_groups;
    for (; first_layer + 1 < product.count; ++first_layer) {
      const unsigned groups = row_groups_of(product, first_layer, kRowTiles);
      if (group < groups) break;
      group -= groups;
    }
    // Four groups of eight rows take turns in each run of 32.
    const int rows_in_lane = product.is_gated ? kRowTiles : 2 * kRowTiles;
    first_row = int64_t{group / 4} * 32 * rows_in_lane + group % 4 * 8 + threadIdx.x / 4;
  }

  // Of the lane's row `i`. In a gate the odd ones are those of `up`.
  NORMKERN_DEVICE const Layer& layer(int i) const {
    return product.layers[product.is_gated ? i % 2 : first_layer];
  }
  NORMKERN_DEVICE int64_t row(int i) const {
    return first_row + 32 * (product.is_gated ? i / 2 : i);
  }
  NORMKERN_DEVICE WeightRow row_to_read(int i) const {
    return {layer(i).weight, min(row(i), layer(i).weight.rows - 1)};
  }

  NORMKERN_DEVICE int64_t token_to_read(int tile) const {
    return min(first_token + 8 * tile + threadIdx.x / 4, product.tokens.count - 1);
  }
};

// The warps that share rows post their sums. Each then adds up and stores some of them.
template <class Format, int kRowTiles, int kTokenTiles>
NORMKERN_DEVICE void store_sums(const Sums (&sums)[kRowTiles][kTokenTiles],
                                const LanePlaces<kRowTiles, kTokenTiles>& places) {
  constexpr int kSums = 4 * kRowTiles * kTokenTiles;
  const Product& product = places.product;
  const int splits = blockDim.y;
  float* const posts = reinterpret_cast<float*>(dynamic_shared_memory()) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    posts[(threadIdx.y * kSums + i) * kWarp] =
        sums[i / 4 / kTokenTiles][i / 4 % kTokenTiles].at[i % 4];
  }
  __syncthreads();
  for (int i = threadIdx.y; i < kSums; i += splits) {
    const int own = i / 4 / kTokenTiles * 2 + i % 4 / 2;
    const int64_t row = places.row(own);
    const int64_t token =
        places.first_token + i / 4 % kTokenTiles * 8 + threadIdx.x % 4 * 2 + i % 2;
    const Layer& layer = places.layer(own);
    const bool is_up = product.is_gated && own % 2;
    if (is_up || row >= layer.weight.rows || token >= product.tokens.count) continue;

    const auto result = [&](const RowResults& results, int index) {
      float sum = 0.0f;
      for (int split = 0; split < splits; ++split) sum += posts[(split * kSums + index) * kWarp];
      return results.of(product.tokens, token, sum * Format::kUnit);
    };
    const RowResults results(layer, row);
    if (product.is_gated) {
      const RowResults of_up(product.layers[1], row);
      const DType dtype = layer.results.dtype;
      const float gate = rounded(result(results, i), dtype),
                  up = rounded(result(of_up, i + 2), dtype);
      store(layer.results, token, row, gated(gate, up, product.gating, dtype));
    } else {
      store(layer.results, token, row, result(results, i));
    }
  }
}

template <class Format, class Columns, int kRowTiles, int kTokenTiles>
__global__ void __launch_bounds__(most_warps(kTokenTiles, Columns::kAligned) * kWarp,
                                  kAimsAtOneBlock<Format>)
    product_kernel(const __grid_constant__ Product product, unsigned token_groups) {
  const LanePlaces<kRowTiles, kTokenTiles> places(product, token_groups);
  WarpProduct<Format, Columns, kRowTiles, kTokenTiles> warp(
      product.tokens, product.first_weight(), [&](int i) { return places.row_to_read(i); },
      [&](int tile) { return places.token_to_read(tile); });
  if (threadIdx.y == 0) {
    const WeightRow own = places.row_to_read(threadIdx.x % (2 * kRowTiles));
    if (const float* const scale = own.weight.row_scale(own.row)) prefetch_to_l2(scale);
  }
  add_all_steps(warp);
  store_sums<Format>(warp.sums, places);
}

}  // namespace normkern
