// How rows are dealt to threads. Pure host code, so that it can be tested for any GPU.
//
// The plan decides speed only. No result of a row depends on it: see reduce.cuh.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>

namespace normkern {

constexpr int kChunk = 8;  // Columns that a thread handles at once: 16 bytes of a 16-bit type.
constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr int kMaxClusterBlocks = 8;
constexpr int kMaxWarpTeams = 8;        // In one block.
constexpr int kMaxSharedTeamWarps = 8;  // In a team that shares its block.
constexpr int kMaxWidth = 1 << 24;

struct DeviceLimits {
  int multiprocessors = 1;
  int cluster_blocks = 1;  // 1 where clusters are not used.
  bool dependent_launch = false;
  int l2_bytes = 0;     // Zero where nothing is fetched ahead.
  bool sm_12x = false;  // Whether to plan for the register limits of that code.
  // By their size, how many clusters run at once if each block fills a multiprocessor. A cluster
  // lies within one group of multiprocessors, so some of those are left over.
  int resident_clusters[kMaxClusterBlocks + 1] = {};
  bool multiplies_bf16 = false;  // On tensor cores. The code is then for sm_80 or later.
  bool data_centre = false;      // Hopper, or the Blackwell GPUs of sm_10x.
};

struct Workload {
  int64_t rows = 0;
  int width = 0;
  int reductions = 0;              // How many times, at most, a row's threads must meet.
  int group_width = 1;             // Columns that share a scale, and so must lie in one warp.
  bool little_arithmetic = false;  // Whether there is no more of it than in a plain RMSNorm.
  bool writes_fp32 = false;        // Each such store fills half of its sectors, and takes longer.
  bool persistent = false;         // Whether a few blocks should loop over the rows.
  bool saturates_dram = false;     // Whether its own loads do, so that prefetching only costs.
  bool can_stream = false;         // Whether a fast streamed kernel takes what is not kept.
};

// The teams that a kernel is compiled for. The fewer kinds, the fewer instructions it runs.
enum class Team {
  kLanes,     // Up to one warp.
  kWarps,     // Whole warps, in one block or several.
  kFlexible,  // Either.
};

struct Tiling {
  Team team;
  int slots;                           // Chunks that each thread holds at once.
  int max_threads;                     // In a block.
  int resident_threads = kMaxThreads;  // On a multiprocessor.
};

// A row belongs to a team of `threads` in each of `blocks_per_row` blocks.
struct Plan {
  int choice = 0;   // The index of the tiling.
  int threads = 1;  // A power of two, or a multiple of a warp.
  int rows_per_block = 1;
  int blocks_per_row = 1;
  bool clustered = false;
  bool streamed = false;
  int tiles_per_block = 1;   // Of a streamed row. A power of two.
  bool warms_up = false;     // Whether to spend instructions before the wait to save time after it.
  int64_t rows_at_once = 0;  // About as many as the device holds.
  int64_t row_groups = 0;    // The grid has `row_groups * blocks_per_row` blocks.
};

// The fastest plan that keeps each row in registers, with one of the tilings that a kernel is
// compiled for; the earlier wins a tie. There is none if the rows are too wide to keep, or
// if they are faster streamed.
std::optional<Plan> plan_resident(const Workload& work, std::initializer_list<Tiling> choices,
                                  const DeviceLimits& device);

// A plan for rows of any width, in which each team walks along its part once for each pass.
Plan plan_streamed(const Workload& work, Tiling tiling, const DeviceLimits& device);

// The blocks from `first_row` on have L2 fetch what lies `rows` ahead of their own.
struct Lead {
  int64_t first_row, rows;
};

// `row_bytes` counts all inputs. There is no lead where it would not pay.
std::optional<Lead> plan_lead(const Workload& work, const Plan& plan, int row_bytes,
                              const DeviceLimits& device);

}  // namespace normkern
