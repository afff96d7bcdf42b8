#include "common/engine/column_sums.cuh"

namespace normkern {
namespace {

// A block takes a warp's width of columns, and each of its warps a share of the rows.
__global__ void __launch_bounds__(kWarp* kWarp)
    add_partial_sums(ColumnTotal first, ColumnTotal second, int rows, int width) {
  __shared__ float of_warps[kWarp][kWarp + 1];  // The padding keeps a column off one bank.
  const ColumnTotal total = blockIdx.y == 0 ? first : second;
  const int start = blockIdx.x * kWarp;
  wait_for_previous_kernel();
  let_next_kernel_start();

  float sum = 0.0f;
  if (const int column = start + threadIdx.x; column < width) {
#pragma unroll 4
    for (int row = threadIdx.y; row < rows; row += kWarp) {
      sum += total.partial.data[PartialSums::floats(row, width) + column];
    }
  }
  of_warps[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();

  sum = across_lanes<kWarp>(of_warps[threadIdx.x][threadIdx.y], Add{});
  if (const int column = start + threadIdx.y; column < width && threadIdx.x == 0) {
    with_type(total.result.dtype, [&](auto type) {
      using T = decltype(type);
      reinterpret_cast<T*>(total.result.data)[column] = T(sum);
    });
  }
}

}  // namespace

void finish_column_sums(const ColumnTotal& first, const ColumnTotal& second, int rows,
                        const Launcher& launch) {
  const int count = static_cast<bool>(first.result) + static_cast<bool>(second.result);
  if (count == 0) return;
  const int width = launch.shape.width;
  launch.kernel(add_partial_sums, dim3(ceil_div(width, kWarp), count), dim3(kWarp, kWarp), 1, 0,
                first.result ? first : second, second, rows, width);
}

}  // namespace normkern
