// The kernel for one layer and tens of tokens.
//
// Where that makes too few blocks, several share the columns, and `finish` adds up their sums.
#pragma once

#include "linear/tiles.cuh"

namespace normkern {

// Those sums are stored four at a time.
NORMKERN_ANYWHERE int64_t partial_stride(const Weight& weight) { return round_up(weight.rows, 4); }

// `partial` is [parts, M, N], or null if there is one part.
template <class Tile>
__global__ void __launch_bounds__(kBlockThreads, 1)
    tiled_kernel(const __grid_constant__ Product product, int part_columns, float* partial) {
#if __CUDA_ARCH__ >= 800
  const Layer& layer = product.layers[0];
  const Weight& weight = layer.weight;
  const Tokens& input = product.tokens;
  const int64_t first_token = int64_t{blockIdx.z} * kBlockTokens;
  const int count = min(input.count - first_token, int64_t{kBlockTokens});
  const int begin = blockIdx.y * part_columns, end = min(begin + part_columns, input.width);
  const auto token_of = [&](int own) { return input.data + (first_token + own) * input.stride; };
  // If `finish` could start early, all its blocks would crowd on the few idle multiprocessors.
  wait_for_previous_kernel();

  Tile tile;
  auto& stages = *reinterpret_cast<typename Tile::Stages*>(dynamic_shared_memory());
  const int64_t row = int64_t{blockIdx.x} * kBlockRows + tile.first_row;
  const int own_rows = min(weight.rows - row, int64_t{Tile::kRowsInLane});
  tile.add_columns(stages, weight, weight, row, own_rows, token_of, count, begin, end);
  if (own_rows <= 0) return;

  const int64_t stride = partial_stride(weight);
  if (partial) {
    float* const to = partial + (blockIdx.y * input.count + first_token) * stride + row;
    tile.for_each_token(count, [&](int token, const Floats<4>& sums) {
      *reinterpret_cast<float4*>(to + token * stride) = bit_cast<float4>(sums);
    });
    return;
  }
  const auto of_row = [&](int i) { return RowResults(layer, row + min(i, own_rows - 1)); };
  const RowResults results[] = {of_row(0), of_row(1), of_row(2), of_row(3)};
  tile.for_each_token(count, [&](int token, const Floats<4>& sums) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < own_rows)
        store(layer.results, first_token + token, row + i, results[i].of(sums.at[i]));
    }
  });
#endif
}

template <class T>
void multiply_in_tiles(const Product& product, const Launcher& launcher) {
  const Weight& weight = product.first_weight();
  const int64_t tokens = product.tokens.count, stride = partial_stride(weight);
  const int64_t row_groups = ceil_div(weight.rows, kBlockRows),
                token_groups = ceil_div(tokens, kBlockTokens);
  const int part_columns =
      plan_part_columns(row_groups * token_groups, weight.width, launcher.device);
  const int parts = ceil_div(weight.width, part_columns);
  float* const partial =
      parts > 1 ? launcher.stream.borrow<float>(parts * tokens * stride) : nullptr;
  with_format_in<T>(weight, [&](auto format) {
    using Tile = CodedTile<decltype(format), T>;
    launch_tiles<typename Tile::Stages>(tiled_kernel<Tile>, dim3(row_groups, parts, token_groups),
                                        launcher, product, part_columns, partial);
  });
  if (partial)
    finish(product, {partial, stride, parts}, {0, tokens}, {0, weight.rows}, launcher.stream);
}

}  // namespace normkern
