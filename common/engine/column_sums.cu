#include "common/engine/column_sums.cuh"

namespace normkern {
namespace {

constexpr int kRun = 4;  // Columns that a thread loads at once.
constexpr int kRuns = kWarp / kRun;
constexpr int kMostShares = kMaxThreads / kRuns;

// A block takes a warp's width of columns, and each threadIdx.y a share of the rows.
__global__ void __launch_bounds__(kMaxThreads)
    add_partial_sums(ColumnTotal first, ColumnTotal second, int rows, int width) {
  __shared__ Vector<kRun> of_shares[kMostShares][kRuns];
  const ColumnTotal total = blockIdx.y == 0 ? first : second;
  const int start = blockIdx.x * kWarp;
  wait_for_previous_kernel();
  let_next_kernel_start();

  Floats<kRun> sums{};
  if (const int column = start + threadIdx.x * kRun; column < width) {
#pragma unroll 4
    for (int row = threadIdx.y; row < rows; row += blockDim.y) {
      const float* const place = total.partial.data + PartialSums::floats(row, width) + column;
      const Vector<kRun> run = *reinterpret_cast<const Vector<kRun>*>(place);
      sums = map(Add{}, sums, bit_cast<Floats<kRun>>(run));
    }
  }
  of_shares[threadIdx.y][threadIdx.x] = bit_cast<Vector<kRun>>(sums);
  __syncthreads();

  if (const int own = threadIdx.y * kRuns + threadIdx.x; own < min(kWarp, width - start)) {
    const float sum = down_column(reinterpret_cast<float*>(of_shares) + own, kWarp, blockDim.y);
    with_type(total.result.dtype, [&](auto type) {
      using T = decltype(type);
      reinterpret_cast<T*>(total.result.data)[start + own] = T(sum);
    });
  }
}

}  // namespace

void finish_column_sums(const ColumnTotal& first, const ColumnTotal& second, int rows,
                        const Launcher& launch) {
  const int count = static_cast<bool>(first.result) + static_cast<bool>(second.result);
  if (count == 0) return;
  const int width = launch.shape.width;
  // Whole warps, whose threads each have about four loads to issue together.
  const int shares = std::min(round_up(ceil_div(rows, 4), kWarp / kRuns), kMostShares);
  launch.kernel(add_partial_sums, dim3(ceil_div(width, kWarp), count), dim3(kRuns, shares), 1, 0,
                first.result ? first : second, second, rows, width);
}

}  // namespace normkern
