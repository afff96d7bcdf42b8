#include "common/engine/column_sums.cuh"

namespace normkern {
namespace {

constexpr int kRun = 4;  // Columns that a thread loads at once.
constexpr int kFewestRuns = kWarp / kRun;
// Smaller ones start too slowly to keep up with a few very wide rows.
constexpr int kSmallestBlock = 256;

// Each threadIdx.x takes a run of columns, and each threadIdx.y a share of the rows.
__global__ void __launch_bounds__(kMaxThreads)
    add_partial_sums(ColumnTotal first, ColumnTotal second, int rows, int width) {
  __shared__ Vector<kRun> of_shares[kMaxThreads];
  const ColumnTotal total = blockIdx.y == 0 ? first : second;
  const int columns = blockDim.x * kRun, start = blockIdx.x * columns;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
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
  of_shares[thread] = bit_cast<Vector<kRun>>(sums);
  __syncthreads();

  if (thread < min(columns, width - start)) {
    const float sum =
        down_column(reinterpret_cast<float*>(of_shares) + thread, columns, blockDim.y);
    with_type(total.result.dtype, [&](auto type) {
      using T = decltype(type);
      reinterpret_cast<T*>(total.result.data)[start + thread] = T(sum);
    });
  }
}

}  // namespace

void finish_column_sums(const ColumnTotal& first, const ColumnTotal& second, int rows,
                        const Launcher& launch) {
  const int count = static_cast<bool>(first.result) + static_cast<bool>(second.result);
  if (count == 0) return;
  const int width = launch.shape.width;
  // Each thread has about four loads to issue together, and each column has a thread.
  const int shares = std::min(round_up(ceil_div(rows, 4), kRun), kMaxThreads / kFewestRuns);
  const int runs = round_up(ceil_div(kSmallestBlock, shares), kFewestRuns);
  launch.kernel(add_partial_sums, dim3(ceil_div(width, runs * kRun), count), dim3(runs, shares), 1,
                0, first.result ? first : second, second, rows, width);
}

}  // namespace normkern
