// The levels of a reduction above the warp: see reduce.cuh.
#pragma once

#include "common/engine/cluster.cuh"
#include "common/engine/reduce.cuh"

namespace normkern {

// Joins the totals of a row's warps, with one barrier, and then those of its blocks.
template <Team kTeam>
class Exchange {
 public:
  NORMKERN_DEVICE Exchange(const Grid& grid, int part)
      : blocks_(kTeam == Team::kLanes ? 1 : grid.cluster_blocks), part_(part) {
    if (blocks_ == 1) return;
    // At fixed addresses: racecheck also takes those of the lanes that skip this for writes.
    if (threadIdx.x == 0) {
      cluster::open(mailboxes());
      cluster::open(mailboxes() + 1);
    }
    cluster::announce_open();
  }

  // Every thread of the block must call this, with the totals of its warp.
  template <int kTotals, class Combine>
  NORMKERN_DEVICE Floats<kTotals> join(Floats<kTotals> totals, Combine combine) {
    if (kTeam == Team::kLanes || (kTeam == Team::kFlexible && blockDim.x <= kWarp)) return totals;
    totals = join_warps(totals, combine);
    if (blocks_ > 1) totals = join_blocks(totals, combine);
    ++round_;
    return totals;
  }

 private:
  // Totals are posted in runs of eight, padded with zeros. There are two sets of each, used in
  // turn, so a set is written again only after a barrier that follows its last reading.
  static constexpr int kRun = 8;
  static_assert(kMaxClusterBlocks == kRun && kMaxSharedTeamWarps == kRun);

  struct alignas(16) Run {
    Floats<1> entries[kRun];
  };

  static NORMKERN_DEVICE cluster::Mailbox* mailboxes() {
    __shared__ cluster::Mailbox both[2];
    return both;
  }

  template <class Combine>
  static NORMKERN_DEVICE float total_of(Run run, Combine combine) {
    return in_pairs<kRun>(run.entries, combine).at[0];
  }

  // A team that shares its block has one run. One that has it to itself may need four.
  template <int kTotals, class Combine>
  NORMKERN_DEVICE Floats<kTotals> join_warps(Floats<kTotals> totals, Combine combine) const {
    __shared__ Run boards[2][kTotals][kMaxWarpTeams];
    auto& board = boards[round_ % 2];
    const unsigned warps = blockDim.x / kWarp;
    const bool long_team = warps > kRun;

    const bool pads = threadIdx.x >= warps && threadIdx.x < (long_team ? kWarp : kRun);
    if (pads || team_lane() == 0) {
      const unsigned entry = threadIdx.y * kRun + (pads ? threadIdx.x : threadIdx.x / kWarp);
#pragma unroll
      for (int i = 0; i < kTotals; ++i) {
        reinterpret_cast<float*>(board[i])[entry] = pads ? 0.0f : totals.at[i];
      }
    }
    __syncthreads();

    const unsigned run = long_team ? threadIdx.x % 4 : threadIdx.y;
#pragma unroll
    for (int i = 0; i < kTotals; ++i) totals.at[i] = total_of(board[i][run], combine);
    if (!long_team) return totals;
    return map([&](float total) { return across_lanes<4>(total, combine); }, totals);
  }

  template <int kTotals, class Combine>
  NORMKERN_DEVICE Floats<kTotals> join_blocks(Floats<kTotals> totals, Combine combine) const {
    __shared__ Run boards[2][kTotals];
    auto& board = boards[round_ % 2];
    cluster::Mailbox* const box = mailboxes() + round_ % 2;

    if (round_ == 0) cluster::await_all_open();
    if (threadIdx.x == 0) cluster::expect(box, blocks_ * sizeof(totals));
    if (threadIdx.x < blocks_) {
#pragma unroll
      for (int i = 0; i < kTotals; ++i) {
        cluster::send(totals.at[i], threadIdx.x, board[i].entries[part_].at, box);
      }
    }
    cluster::await(box, round_ / 2);

#pragma unroll
    for (int i = 0; i < kTotals; ++i) {
      Run run = board[i];
#pragma unroll
      for (int block = 2; block < kRun; ++block) {
        if (block >= blocks_) run.entries[block] = {};
      }
      totals.at[i] = total_of(run, combine);
    }
    return totals;
  }

  const int blocks_;
  const int part_;
  unsigned round_ = 0;
};

}  // namespace normkern
