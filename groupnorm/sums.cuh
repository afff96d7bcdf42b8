// Adds up what the tiles have found, in a fixed order.
//
// Sums are in fp64 from a thread's share on. That costs little, and lets a variance be the
// difference of two of them.
#pragma once

#include "common/engine/launch.cuh"

namespace normkern {

struct alignas(16) Sums {
  double first, second;

  NORMKERN_DEVICE void operator+=(const Sums& other) {
    first += other.first;
    second += other.second;
  }
};

// Over each aligned run of `lanes` lanes.
NORMKERN_DEVICE Sums over_lanes(Sums sums, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2) {
    sums +=
        {__shfl_xor_sync(~0u, sums.first, distance), __shfl_xor_sync(~0u, sums.second, distance)};
  }
  return sums;
}

// The threads along threadIdx.x share a total. If they are more than a warp, they are the block.
template <class Job>
__global__ void __launch_bounds__(kMaxThreads)
    total_kernel(unsigned count, int64_t terms, const Job job) {
  __shared__ Sums of_warps[kMaxThreads / kWarp];
  const unsigned index = blockIdx.x * blockDim.y + threadIdx.y;
  if (index >= count) terms = 0;
  wait_for_previous_kernel();
  let_next_kernel_start();
  Sums sums{};
#pragma unroll 4
  for (int64_t i = threadIdx.x; i < terms; i += blockDim.x) sums += job.term(index, i);
  sums = over_lanes(sums, min(blockDim.x, kWarp));
  if (blockDim.x > kWarp) {
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = sums;
    __syncthreads();
    if (threadIdx.x >= kWarp) return;
    sums = over_lanes(threadIdx.x < blockDim.x / kWarp ? of_warps[threadIdx.x] : Sums{}, kWarp);
  }
  if (threadIdx.x == 0 && index < count) job.finish(index, sums);
}

// For each index below `count`, calls `job.finish(index, total)` with the total of
// `job.term(index, i)` over all i below `terms`.
template <class Job>
void find_totals(int64_t count, int64_t terms, const Job& job, Stream stream) {
  constexpr int kSharedBlock = 128;
  if (count > INT_MAX) throw std::invalid_argument("input has too many groups for one launch");
  const int team = terms < kWarp
                       ? next_power_of_two(terms)
                       : std::min<int64_t>(round_up(ceil_div(terms, 4), kWarp), kMaxThreads);
  const int teams = team > kWarp ? 1 : kSharedBlock / team;
  Launcher::on(stream).kernel(total_kernel<Job>, dim3(ceil_div(count, teams)), dim3(team, teams), 1,
                              0, static_cast<unsigned>(count), terms, job);
}

}  // namespace normkern
