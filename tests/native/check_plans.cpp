// Plans a sweep of workloads for the device in argv, and prints each assumption of the kernels
// that a plan breaks. The last line counts the plans by kind.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "common/engine/plan.h"
#include "common/operand.h"

using namespace normkern;

namespace {

std::vector<int> widths() {
  std::vector<int> all;
  for (int width = 1; width < 2200; ++width) all.push_back(width);
  for (int power = 2048; power <= kMaxWidth; power *= 2) {
    for (int eighths = 5; eighths <= 8; ++eighths) {
      for (int step : {-8, -1, 0, 1, 8, 128}) all.push_back(power / 8 * eighths + step);
    }
  }
  return all;
}

void check(const Workload& work, const Tiling& tiling, const Plan& plan,
           const DeviceLimits& device) {
  const auto require = [&](bool holds, const char* assumption) {
    if (holds) return;
    std::printf("%s: %lld x %d in %d slots\n", assumption, static_cast<long long>(work.rows),
                work.width, tiling.slots);
  };
  const int block = plan.threads * plan.rows_per_block;
  const int64_t part = int64_t{plan.threads} * tiling.slots * kChunk * plan.tiles_per_block;
  const bool whole_warps = plan.threads % kWarp == 0;

  require(block <= tiling.max_threads, "a block fits its registers");
  require(block % kWarp == 0, "shuffles have whole warps");
  require(whole_warps || is_power_of_two(plan.threads), "a team does not straddle warps");
  require(tiling.team != Team::kLanes || (plan.threads <= kWarp && plan.blocks_per_row == 1),
          "lanes are one warp at most");
  require(tiling.team != Team::kWarps || whole_warps, "warps are whole");
  require(plan.threads * kChunk >= work.group_width, "a group lies in one slot of one warp");
  require(part * plan.blocks_per_row >= work.width, "every column has a thread");
  require(part * (plan.blocks_per_row - 1) < work.width, "every block has a column");
  require(
      work.persistent ? plan.row_groups >= 1 : plan.row_groups * plan.rows_per_block >= work.rows,
      "every row has a team");
  const int sharing = tiling.resident_threads / block;
  require(!work.persistent || plan.row_groups == 1 ||
              plan.row_groups * plan.blocks_per_row <= sharing * device.multiprocessors,
          "persistent blocks all run at once");

  require(plan.clustered == (work.reductions > 0 && !plan.streamed && plan.blocks_per_row > 1),
          "a row's blocks can meet");
  if (plan.clustered) {
    require(plan.blocks_per_row <= device.cluster_blocks, "the device has such a cluster");
    require(is_power_of_two(plan.threads) && plan.threads > kWarp, "a block is a whole subtree");
    require(!work.persistent ||
                plan.row_groups <= sharing * device.resident_clusters[plan.blocks_per_row],
            "persistent clusters all run at once");
  }
  if (plan.streamed) {
    require(is_power_of_two(part), "a tile and a block are whole subtrees");
    require(plan.blocks_per_row == 1 || (plan.rows_per_block == 1 && whole_warps),
            "a row that is cut has its blocks to itself");
    require(plan.blocks_per_row <= plan.threads, "each block's totals have a thread");
    require(work.width < 1 << 20 ||
                work.rows * plan.blocks_per_row >= std::min(device.multiprocessors, 48),
            "a few long rows fill the GPU");
  }
  if (plan.rows_per_block > 1 && (plan.threads > kWarp || tiling.team == Team::kWarps)) {
    require(plan.rows_per_block <= kMaxWarpTeams && plan.threads <= kMaxSharedTeamWarps * kWarp,
            "the totals fit the board");
  }
}

std::vector<Workload> workloads() {
  std::vector<Workload> all;
  for (int64_t rows : {1LL, 33LL, 410LL, 4096LL, 1LL << 33}) {
    for (int width : widths()) {
      for (int traits = 0; traits < 32; ++traits) {
        Workload work{rows, width};
        work.persistent = traits & 1;
        work.reductions = traits >> 1 & 1;
        work.little_arithmetic = traits & 4;
        work.writes_fp32 = traits & 8;
        work.group_width = traits & 16 ? 128 : 1;
        if (width <= kMaxWidth && width % work.group_width == 0) all.push_back(work);
      }
    }
  }
  return all;
}

std::vector<Tiling> tilings(const Workload& work) {
  if (work.persistent) {
    return {{Team::kLanes, 4, 256, 256},    {Team::kWarps, 4, 256, 256},
            {Team::kFlexible, 2, 256, 256}, {Team::kFlexible, 2, 384, 384},
            {Team::kFlexible, 2, 512, 512}, {Team::kFlexible, 1, 512, 512}};
  }
  return {{Team::kLanes, 3, kMaxThreads},
          {Team::kLanes, 6, kMaxThreads},
          {Team::kWarps, 2, kMaxThreads},
          {Team::kWarps, 4, 896},
          {Team::kFlexible, 1, 512}};
}

// Choices that measurements on an H100 have settled.
void check_choices(const DeviceLimits& device) {
  const auto is_kept = [&](int width, int reductions, bool can_stream) {
    Workload work{4096, width, reductions};
    work.can_stream = can_stream;
    return plan_resident(work, {{Team::kWarps, 4, 896, 896}}, device).has_value();
  };
  if (device.cluster_blocks == kMaxClusterBlocks) {
    if (!is_kept(65536, 2, true)) std::puts("blocks that share a multiprocessor keep their row");
    if (is_kept(131072, 2, true)) std::puts("a wider LayerNorm is streamed");
    if (!is_kept(131072, 2, false)) std::puts("but only if it has a fast kernel for that");
    if (!is_kept(131072, 1, true)) std::puts("an RMSNorm keeps it");
  }
  const auto takes_four_slots = [&](int64_t rows) {
    Workload work{rows, 1024, 1};
    work.persistent = true;
    const Tiling two{Team::kFlexible, 2, 384, 384}, four{Team::kLanes, 4, 256, 256};
    return plan_resident(work, {two, four}, device)->choice == 1;
  };
  if (takes_four_slots(2)) std::puts("a backward pass spreads a few short rows over more threads");
  if (!takes_four_slots(1 << 20)) std::puts("and gives each of many rows to one warp");
}

}  // namespace

int main(int, char** argv) {
  DeviceLimits device{std::atoi(argv[1]), std::atoi(argv[2])};
  for (int blocks = 2; blocks <= device.cluster_blocks; ++blocks) {
    device.resident_clusters[blocks] = std::max(device.multiprocessors / blocks - 1, 1);
  }
  check_choices(device);
  long whole = 0, clustered = 0, streamed = 0;
  for (const Workload& work : workloads()) {
    for (const Tiling& tiling : tilings(work)) {
      if (const auto plan = plan_resident(work, {tiling}, device)) {
        check(work, tiling, *plan, device);
        ++(plan->clustered ? clustered : whole);
      } else if (tiling.team != Team::kLanes) {
        if (work.reductions == 0)
          std::printf("no plan for width %d without a reduction\n", work.width);
      }
    }
    if (work.persistent) continue;
    for (const Tiling& tiling : {Tiling{Team::kFlexible, 1, 512}, {Team::kWarps, 4, 512, 512}}) {
      check(work, tiling, plan_streamed(work, tiling, device), device);
      ++streamed;
    }
  }
  std::printf("%ld %ld %ld\n", whole, clustered, streamed);
}
