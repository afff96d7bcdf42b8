// The thresholds were measured on an H100, and scale with the number of multiprocessors.
#include "common/engine/plan.h"

#include <algorithm>
#include <cmath>

#include "common/operand.h"

namespace normkern {
namespace {

// Enough for a block that has a multiprocessor to itself.
constexpr int kTinyBlock = 64;
// Smaller blocks are launched too slowly to keep up with DRAM.
constexpr int kSmallBlock = 128;
// A row that is split is split into blocks of this size, if a cluster has room for them.
constexpr int kMediumBlock = 256;
// Past this, too few blocks share a multiprocessor for one's loads to overlap another's stores.
constexpr int kLargeBlock = 512;
// Fewer lanes than this read less than two whole sectors at a time.
constexpr int kFewestLanes = 4;

int threads_needed(const Workload& work, int slots) {
  return std::max({ceil_div(work.width, kChunk * slots), work.group_width / kChunk, kFewestLanes});
}

// With few rows all work is in flight at once, and the time is that of the slowest thread.
bool has_few_rows(const Workload& work, const DeviceLimits& device) {
  const int64_t chunks = work.rows * ceil_div(work.width, kChunk);
  return !work.persistent && chunks <= int64_t{device.multiprocessors} * kMaxThreads;
}

// The same for a persistent kernel. Its time otherwise goes to partial sums and barriers.
bool has_few_short_rows(const Workload& work, const DeviceLimits& device) {
  constexpr int kShortRow = 1024;
  return work.persistent && work.width <= kShortRow &&
         work.rows * work.width <= int64_t{device.multiprocessors} * kMediumBlock * kChunk;
}

// Each persistent block writes a row of partial sums, which costs as much as a row of the input.
// So if all rows run at once, the teams of a multiprocessor share one block where they can.
int teams_in_one_pass(const Workload& work, int team, Tiling tiling, const DeviceLimits& device) {
  if (!work.persistent || team < kWarp || team > kMaxSharedTeamWarps * kWarp) return 1;
  const int64_t teams = ceil_div(work.rows, device.multiprocessors);
  return teams <= std::min(kMaxWarpTeams, tiling.max_threads / team) ? teams : 1;
}

int rows_per_block(const Workload& work, int team, Tiling tiling, const DeviceLimits& device) {
  const bool sparse = work.rows * team <= int64_t{device.multiprocessors} * kTinyBlock;
  // Fewer blocks write fewer partial sums, but small ones fill a roomier multiprocessor better.
  const bool alone = work.persistent && tiling.resident_threads == kMediumBlock;
  const int block = sparse ? kTinyBlock : alone ? kMediumBlock : kSmallBlock;
  return std::max({block / team, teams_in_one_pass(work, team, tiling, device), 1});
}

// How many blocks, or clusters of them, the device runs at once.
int resident_groups(const Plan& plan, Tiling tiling, const DeviceLimits& device) {
  // Clusters that share multiprocessors seldom pack perfectly, and one left over would run alone.
  constexpr int kSpareClusters = 3;
  const int sharing = tiling.resident_threads / (plan.threads * plan.rows_per_block);
  if (!plan.clustered) return sharing * device.multiprocessors / plan.blocks_per_row;
  const int unshared = std::min(device.multiprocessors / plan.blocks_per_row,
                                device.resident_clusters[plan.blocks_per_row]);
  return std::max(sharing * unshared - kSpareClusters, unshared);
}

Plan with_row_groups(Plan plan, const Workload& work, Tiling tiling, const DeviceLimits& device) {
  plan.row_groups = ceil_div(work.rows, plan.rows_per_block);
  plan.warms_up = device.dependent_launch && has_few_rows(work, device);
  if (work.persistent) {
    const int resident = std::max(resident_groups(plan, tiling, device), 1);
    plan.row_groups = std::min<int64_t>(plan.row_groups, resident);
  }
  return plan;
}

// Spreads a team over blocks of about `threads`, or over the smallest that a cluster allows.
std::optional<Plan> split(const Workload& work, int team, int threads, int max_threads,
                          const DeviceLimits& device) {
  Plan plan;
  plan.clustered = work.reductions > 0;
  plan.threads = plan.clustered
                     ? std::max(threads, next_power_of_two(ceil_div(team, device.cluster_blocks)))
                     : round_up(ceil_div(team, ceil_div(team, threads)), kWarp);
  plan.blocks_per_row = ceil_div(team, plan.threads);
  if (plan.threads > max_threads || plan.blocks_per_row == 1) return std::nullopt;
  return plan;
}

// Splitting a row into medium blocks can waste the GPU in two ways: the last block may be half
// empty, or the blocks may not divide a multiprocessor's registers. Neither matters if each thread
// has more than two slots, because its loads then keep DRAM busy anyway.
bool wastes_medium_blocks(int team, Tiling tiling) {
  return tiling.slots <= 2 && (round_up(team, kSmallBlock) % kMediumBlock != 0 ||
                               tiling.resident_threads % kMediumBlock != 0);
}

std::optional<Plan> lay_out(const Workload& work, Tiling tiling, const DeviceLimits& device) {
  const int max_threads = tiling.max_threads;
  const int needed = threads_needed(work, tiling.slots);
  if (tiling.team == Team::kLanes && needed > kWarp) return std::nullopt;
  const bool whole_warps = tiling.team == Team::kWarps || needed > kWarp;
  const int team = whole_warps ? round_up(needed, kWarp) : next_power_of_two(needed);

  // A block that has a multiprocessor to itself leaves it idle at every barrier.
  const int shareable = std::min(kLargeBlock, tiling.resident_threads / 2);
  int whole_up_to = work.reductions ? shareable : kMediumBlock, part = kMediumBlock;
  if (work.persistent) {
    whole_up_to = max_threads;
    if (wastes_medium_blocks(team, tiling)) part = kSmallBlock;
  } else if (work.writes_fp32 ||
             (has_few_rows(work, device) && 2 * work.rows <= device.multiprocessors)) {
    whole_up_to = work.reductions ? kMediumBlock : kSmallBlock;
    part = kSmallBlock;
  }
  if (team > whole_up_to) {
    if (const auto plan = split(work, team, part, max_threads, device)) return plan;
  }
  if (team > max_threads) return std::nullopt;

  Plan plan;
  plan.threads = team;
  plan.rows_per_block = rows_per_block(work, team, tiling, device);
  return plan;
}

// Lower is faster.
double cost(const Workload& work, Tiling tiling, const Plan& plan, const DeviceLimits& device) {
  // Every thread has a fixed amount of work, worth about this many chunks.
  constexpr double kOverhead = 2.5;
  const int slots = tiling.slots;
  // Blocks that cannot share a multiprocessor leave it idle whenever their cluster meets. If it
  // meets twice, as in a LayerNorm, then reading the row again is faster.
  const bool idles = plan.clustered && 2 * plan.threads > tiling.resident_threads;
  if (work.can_stream && idles && work.reductions > 1) return INFINITY;
  if (has_few_short_rows(work, device)) return slots + kOverhead;
  if (has_few_rows(work, device)) {
    const int64_t blocks = ceil_div(work.rows, plan.rows_per_block) * plan.blocks_per_row;
    const int64_t sharing = ceil_div(blocks, device.multiprocessors) * plan.rows_per_block;
    // Fewer threads than a large block leave a multiprocessor waiting on their instructions.
    return std::max<int64_t>(sharing * plan.threads, kLargeBlock) * (slots + kOverhead);
  }
  // That fixed work costs nothing if the kernel has little other arithmetic, or if all teams run at
  // once and so wait for DRAM together. Then the best plan is the one with the fewest empty slots.
  const int team = plan.threads * plan.blocks_per_row;
  const bool at_once =
      !work.persistent && work.rows <= int64_t{device.multiprocessors} * kMaxThreads / team;
  return team *
         (slots + ((work.little_arithmetic || at_once) && team <= kMediumBlock ? 0 : kOverhead));
}

// Into how many parts, at most, to cut a streamed row, so that a few rows fill the GPU.
int streamed_parts(const Workload& work, const Plan& plan, Tiling tiling,
                   const DeviceLimits& device) {
  // A block walks this many columns in about the time of the launches that a cut row adds.
  constexpr int kShortWalk = 1 << 16;
  // With fewer waves of blocks than this, a last one that is not full leaves much of the GPU idle.
  constexpr int kWaves = 4;
  const int64_t wave = int64_t{device.multiprocessors} * (tiling.resident_threads / plan.threads);
  if (work.width <= kShortWalk || work.rows >= kWaves / 2 * wave) return 1;
  // Each thread fetches the totals of one part.
  return std::min<int64_t>(ceil_div(kWaves * wave, work.rows), plan.threads);
}

}  // namespace

std::optional<Plan> plan_resident(const Workload& work, std::initializer_list<Tiling> choices,
                                  const DeviceLimits& device) {
  std::optional<Plan> best;
  double lowest = INFINITY;
  for (const Tiling& tiling : choices) {
    const std::optional<Plan> plan = lay_out(work, tiling, device);
    if (!plan) continue;
    if (const double estimate = cost(work, tiling, *plan, device); estimate < lowest) {
      lowest = estimate;
      best = with_row_groups(*plan, work, tiling, device);
      best->rows_at_once = int64_t{device.multiprocessors} * tiling.resident_threads /
                           (plan->threads * plan->blocks_per_row);
      best->choice = &tiling - choices.begin();
    }
  }
  return best;
}

Plan plan_streamed(const Workload& work, Tiling tiling, const DeviceLimits& device) {
  Plan plan;
  plan.streamed = true;
  const int fewest = tiling.team == Team::kWarps ? kWarp : 1;
  const int needed = std::max(threads_needed(work, tiling.slots), fewest);
  plan.threads = std::min({next_power_of_two(needed), kLargeBlock, tiling.max_threads});
  // With rows to spare, a shorter tile leaves fewer threads idle at the end of the row.
  while (!has_few_rows(work, device) && plan.threads > kWarp &&
         round_up(needed, plan.threads) > needed + needed / 4) {
    plan.threads /= 2;
  }
  const int tiles = ceil_div(needed, plan.threads);
  plan.rows_per_block = rows_per_block(work, plan.threads, tiling, device);
  plan.tiles_per_block =
      next_power_of_two(ceil_div(tiles, streamed_parts(work, plan, tiling, device)));
  plan.blocks_per_row = ceil_div(tiles, plan.tiles_per_block);
  return with_row_groups(plan, work, tiling, device);
}

std::optional<Lead> plan_lead(const Workload& work, const Plan& plan, int row_bytes,
                              const DeviceLimits& device) {
  if (row_bytes == 0 || plan.streamed || work.saturates_dram) return std::nullopt;
  // What is fetched much earlier than this is often evicted before its use.
  const int64_t most = device.l2_bytes / 9 / row_bytes;
  Lead lead{0, most / 2};
  if (work.persistent) {
    // A block loads its next row itself, so it takes more than one pass to gain much.
    const int64_t pass = plan.row_groups * plan.rows_per_block, ahead = pass + pass / 4;
    if (plan.threads > kWarp) {
      lead.rows = 2 * pass <= most ? 2 * pass : ahead;
    } else {
      // Warps that never meet drift apart, and lose from a long lead. Close to the limit that costs
      // up to a sixth of the bandwidth, so there each block fetches only its own rows.
      lead.rows = ahead <= most - most / 5 ? ahead : pass;
    }
  } else {
    // Fetching a row whose loads are already in flight slows them.
    lead.first_row = plan.rows_at_once - lead.rows;
  }
  const bool pays = lead.rows > 0 && lead.rows <= most && lead.first_row + lead.rows < work.rows;
  return pays ? std::optional(lead) : std::nullopt;
}

}  // namespace normkern
