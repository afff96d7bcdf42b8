#include "common/engine/plan.h"

#include <algorithm>

#include "common/operand.h"

namespace normkern {
namespace {

constexpr int kBlockThreads = 128;
constexpr int kPartThreads = 256;

int next_power_of_two(int value) {
  int power = 1;
  while (power < value) power *= 2;
  return power;
}

int64_t count_row_groups(const Workload& work, const Plan& plan, const DeviceLimits& device) {
  const int64_t groups = ceil_div(work.rows, plan.rows_per_block);
  if (!work.persistent) return groups;
  return std::min<int64_t>(groups, std::max(device.multiprocessors / plan.blocks_per_row, 1));
}

std::optional<Plan> lay_out(const Workload& work, Tiling tiling, int max_threads,
                            const DeviceLimits& device) {
  const int needed =
      std::max(ceil_div(work.width, kChunk * tiling.slots), work.group_width / kChunk);
  if (tiling.team == Team::kLanes && needed > kWarp) return std::nullopt;
  const bool whole_warps = tiling.team == Team::kWarps || tiling.team == Team::kBlocks;
  const int team =
      needed > kWarp || whole_warps ? round_up(needed, kWarp) : next_power_of_two(needed);

  Plan plan;
  plan.threads = team;
  if (!work.reduces && team > kPartThreads) {
    plan.blocks_per_row = ceil_div(team, kPartThreads);
    plan.threads = round_up(ceil_div(team, plan.blocks_per_row), kWarp);
  } else if (team > max_threads) {
    plan.threads = std::max(work.persistent ? max_threads : kPartThreads,
                            next_power_of_two(ceil_div(team, device.cluster_blocks)));
    if (tiling.team == Team::kWarps || plan.threads > max_threads) return std::nullopt;
    plan.blocks_per_row = ceil_div(team, plan.threads);
    plan.clustered = true;
  } else {
    plan.rows_per_block = std::max((work.persistent ? max_threads : kBlockThreads) / team, 1);
  }
  plan.row_groups = count_row_groups(work, plan, device);
  return plan;
}

}  // namespace

std::optional<Plan> plan_resident(const Workload& work, std::initializer_list<Tiling> choices,
                                  int max_threads, const DeviceLimits& device) {
  const int64_t chunks = work.rows * ceil_div(work.width, kChunk);
  const bool few_rows = chunks <= int64_t{device.multiprocessors} * 1024;
  std::optional<Plan> last;
  int choice = 0;
  for (const Tiling& tiling : choices) {
    if (auto plan = lay_out(work, tiling, max_threads, device)) {
      plan->choice = choice;
      const int team = plan->threads * plan->blocks_per_row;
      if (team <= 16 || (few_rows && (team <= max_threads / 2 || !work.reduces))) return plan;
      last = plan;
    }
    ++choice;
  }
  return last;
}

Plan plan_streamed(const Workload& work, int max_threads, const DeviceLimits& device) {
  Plan plan;
  plan.threads = max_threads;
  plan.row_groups = count_row_groups(work, plan, device);
  return plan;
}

}  // namespace normkern
