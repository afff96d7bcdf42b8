// Follows every block's prefetches through a sweep of launches, and prints each that goes wrong.
// The last line counts the launches that fetch ahead and those that do not.
#include <cstdio>

#include "common/engine/lookahead.cuh"

using namespace normkern;

namespace {

constexpr uintptr_t kStart = (uintptr_t{1} << 40) + 2;
constexpr int kGrain = 16;

DeviceLimits h100() {
  DeviceLimits device{132, 8, true, 50 << 20};
  for (int blocks = 2; blocks <= 8; ++blocks) device.resident_clusters[blocks] = 128 / blocks;
  return device;
}

// How many bytes the launch fetches.
uint64_t follow(const Operand& input, int64_t rows, const Workload& work) {
  const Plan plan = plan_resident(work, {{Team::kFlexible, 4, 512}}, h100()).value();
  const Lookahead lookahead({input}, rows, work, plan, h100());
  const auto require = [&](bool holds, const char* assumption) {
    if (!holds)
      std::printf("%s: %lld x %d\n", assumption, static_cast<long long>(rows), work.width);
  };

  const uint64_t row_bytes = input.width * 2, end = kStart + rows * row_bytes;
  uint64_t fetched = 0, reached = 0;
  for (int64_t row = 0; row < work.rows; row += plan.rows_per_block) {
    for (int part = 0; lookahead.covers(row) && part < plan.blocks_per_row; ++part) {
      lookahead.with_range(0, row, part, [&](uint64_t first, unsigned bytes) {
        require(first % kGrain == 0 && bytes % kGrain == 0, "a range is whole vectors");
        require(first >= kStart && first + bytes <= end, "a range lies in the tensor");
        require(first > kStart + row * row_bytes, "a range lies ahead");
        require(reached == 0 || first <= reached, "the ranges leave no gap");
        reached = first + bytes;
        fetched += bytes;
      });
    }
  }
  require(fetched <= rows * row_bytes * 11 / 10, "little is fetched twice");
  return fetched;
}

// How many passes of the grid the backward pass of a 16-bit norm fetches ahead.
double passes_ahead(int width) {
  Workload work{100000, width, 1};
  work.persistent = true;
  const Plan plan = plan_resident(work, {{Team::kLanes, 4, 256, 256}}, h100()).value();
  const Lead lead = plan_lead(work, plan, 4 * width, h100()).value();
  return static_cast<double>(lead.rows) / (plan.row_groups * plan.rows_per_block);
}

}  // namespace

int main() {
  for (int width : {128, 512, 1024}) {
    if (passes_ahead(width) != 1) std::printf("full warps fetch others' rows: %d\n", width);
  }
  if (passes_ahead(768) <= 1) std::printf("warps with room in L2 fetch only their own rows\n");

  long ahead = 0, idle = 0;
  for (int width : {1, 64, 127, 1001, 4096, 12289, 40000}) {
    for (int64_t bytes : {1 << 18, 12 << 20, 100 << 20}) {
      for (bool persistent : {false, true}) {
        const int64_t rows = bytes / (2 * width) + 1;
        // As a format pads them, so that the last blocks have no input.
        Workload work{round_up(rows, 128), width, 1};
        work.persistent = persistent;
        Operand input{reinterpret_cast<char*>(kStart), width, DType::kBFloat16, 2 * width};
        ++(follow(input, rows, work) > 0 ? ahead : idle);

        input.stride *= 3;
        if (follow(input, rows, work) > 0) std::printf("the gaps of a view are fetched\n");
      }
    }
  }
  std::printf("%ld %ld\n", ahead, idle);
}
