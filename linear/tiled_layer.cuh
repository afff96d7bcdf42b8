// The kernel for one layer and tens or hundreds of tokens.
//
// Where that makes too few blocks, several share the columns, and `finish` adds up their sums.
#pragma once

#include "linear/tiles.cuh"

namespace normkern {

// `partial` is [parts, M, N], or null if there is one part.
template <class Source, class T>
__global__ void __launch_bounds__(kTileThreads, 1)
    tiled_kernel(const __grid_constant__ Product product, int part_columns, float* partial) {
#if __CUDA_ARCH__ >= 800
  const Layer& layer = product.layers[0];
  const Weight& weight = layer.weight;
  const Tokens& input = product.tokens;
  const int64_t first_row = int64_t{blockIdx.x} * Source::kRows;
  const int64_t first_token = int64_t{blockIdx.z} * kTileTokens;
  const int count = min(input.count - first_token, int64_t{kTileTokens});
  const int begin = blockIdx.y * part_columns, end = min(begin + part_columns, input.width);
  // Rows and tokens past the end repeat the last, and their sums are dropped.
  const auto row_of = [&](int own) { return min(first_row + own, weight.rows - 1); };
  const RowCopier<kTileTokens> tokens(
      [&](int own) { return input.data + (first_token + min(own, count - 1)) * input.stride; });
  prefetch_to_l2(weight.data + row_of(threadIdx.x) * weight.stride +
                 begin / (weight.four_bits() ? 2 : 1));
  // If `finish` could start early, all its blocks would crowd on the few idle multiprocessors.
  wait_for_previous_kernel();

  Source source(weight, weight, row_of, begin, end);
  WarpTile<Source, T> warp;
  warp.add_columns(*reinterpret_cast<Stage<Source>(*)[2]>(dynamic_shared_memory()), source, tokens,
                   count, begin, end);

  const int64_t stride = partial_stride(weight);
#pragma unroll
  for (int tile = 0; tile < warp.kRowTiles; ++tile) {
    const int64_t row = first_row + warp.row_of(tile);
    if (row >= weight.rows) continue;
    if (partial) {
      float* const to = partial + (blockIdx.y * input.count + first_token) * stride + row;
      warp.for_each_token(tile, [&](int token, float first, float second) {
        if (token < count) *reinterpret_cast<float2*>(to + token * stride) = {first, second};
      });
    } else {
      const RowResults of_first(layer, row), of_second(layer, min(row + 1, weight.rows - 1));
      warp.for_each_token(tile, [&](int token, float first, float second) {
        if (token >= count) return;
        store(layer.results, first_token + token, row, of_first.of(first));
        if (row + 1 < weight.rows)
          store(layer.results, first_token + token, row + 1, of_second.of(second));
      });
    }
  }
#endif
}

template <class T>
void multiply_in_tiles(const Product& product, const Launcher& launcher) {
  const Weight& weight = product.first_weight();
  const Range tokens{0, product.tokens.count};
  with_format(weight, [&](auto format) {
    using Source = typename SourceOf<decltype(format), T>::Type;
    const int64_t row_groups = ceil_div(weight.rows, Source::kRows),
                  token_groups = ceil_div(tokens.count, kTileTokens);
    const int part_columns =
        plan_part_columns(row_groups * token_groups, weight.width, launcher.device);
    const int parts = ceil_div(weight.width, part_columns);
    const int64_t stride = partial_stride(weight);
    float* const partial =
        parts > 1 ? launcher.stream.borrow<float>(parts * tokens.count * stride) : nullptr;
    launch_tiles<Stage<Source>[2]>(tiled_kernel<Source, T>, dim3(row_groups, parts, token_groups),
                                   launcher, product, part_columns, partial);
    if (partial)
      finish(product, {partial, stride, parts}, tokens, {0, weight.rows}, launcher.stream);
  });
}

}  // namespace normkern
