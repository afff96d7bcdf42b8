// Sums and maxima over a row, delivered to every thread of its team.
//
// Every sum is the same tree: chunks are added in neighbouring pairs, then those sums in
// neighbouring pairs, and so on, with zeros past the row's end. Lanes, slots, warps, blocks and
// tiles are successive levels of that tree, each a power of two wide, so no launch shape can change
// a bit of the result.
#pragma once

#include "common/engine/cluster.cuh"
#include "common/engine/grid.cuh"
#include "common/engine/values.cuh"

namespace normkern {

// Zero must be neutral to both.
struct Add {
  NORMKERN_DEVICE float operator()(float a, float b) const { return __fadd_rn(a, b); }
};

struct Largest {
  NORMKERN_DEVICE float operator()(float a, float b) const { return larger_magnitude(a, b); }
};

// Over each aligned run of `lanes` lanes, at most kMost. It has no branch, so that the shuffles of
// several values overlap.
template <int kMost, int kFirstDistance = 1, class Combine>
NORMKERN_DEVICE float across_lanes(float value, Combine combine, int lanes = kMost) {
#pragma unroll
  for (int distance = kFirstDistance; distance < kMost; distance *= 2) {
    const float other = __shfl_xor_sync(~0u, value, distance);
    value = combine(value, distance < lanes ? other : 0.0f);
  }
  return value;
}

template <int kCount, int kTotals, class Combine>
NORMKERN_DEVICE Floats<kTotals> in_pairs(const Floats<kTotals>* terms, Combine combine) {
  if constexpr (kCount == 1) {
    return terms[0];
  } else {
    constexpr int kFirst = kCount == 3 ? 2 : kCount / 2;
    return map(combine, in_pairs<kFirst>(terms, combine),
               in_pairs<kCount - kFirst>(terms + kFirst, combine));
  }
}

// `across_lanes` for kCount values with about as many shuffles in all: at every step a lane keeps
// half of its values and hands over the rest. Lane i gets total i % kCount.
template <int kMost, int kDistance = 1, int kCount, class Combine>
NORMKERN_DEVICE float scattered(const Floats<kCount>& values, Combine combine, int lanes = kMost) {
  if constexpr (kCount == 1) {
    return across_lanes<kMost, kDistance>(values.at[0], combine, lanes);
  } else {
    const bool upper = threadIdx.x & kDistance;
    Floats<kCount / 2> kept;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float even = values.at[2 * i], odd = values.at[2 * i + 1];
      kept.at[i] = combine(upper ? odd : even, __shfl_xor_sync(~0u, upper ? even : odd, kDistance));
    }
    return scattered<kMost, 2 * kDistance>(kept, combine, lanes);
  }
}

// The totals of a team's lanes and slots, in each of those lanes.
template <class Tiles, int kTotals, int kSlots, class Combine>
NORMKERN_DEVICE Floats<kTotals> within_warp(const Floats<kTotals> (&of_slots)[kSlots],
                                            Combine combine) {
  if constexpr (std::is_same_v<Combine, Largest>) {
    // A maximum does not depend on its order, so it takes the cheapest.
    return map([&](float value) { return across_lanes<kWarp>(value, combine, Tiles::lanes()); },
               in_pairs<kSlots>(of_slots, combine));
  } else if constexpr (Tiles::kTeam == Team::kWarps && kTotals * kSlots >= 4) {
    Floats<kTotals * kSlots> all;
#pragma unroll
    for (int i = 0; i < kTotals * kSlots; ++i) all.at[i] = of_slots[i % kSlots].at[i / kSlots];
    const float own = across_lanes<kSlots>(scattered<kWarp>(all, combine), combine);
    Floats<kTotals> totals;
#pragma unroll
    for (int i = 0; i < kTotals; ++i) {
      totals.at[i] = kTotals == 1 ? own : __shfl_sync(~0u, own, i * kSlots, kWarp);
    }
    return totals;
  } else {
    Floats<kTotals> sums[kSlots];
#pragma unroll
    for (int i = 0; i < kSlots; ++i) sums[i] = of_slots[i];
#pragma unroll
    for (int distance = 1; distance < kWarp && distance < Tiles::lanes(); distance *= 2) {
      const auto step = [&](float sum) {
        return combine(sum, __shfl_xor_sync(~0u, sum, distance));
      };
#pragma unroll
      for (int i = 0; i < kSlots; ++i) sums[i] = map(step, sums[i]);
    }
    return in_pairs<kSlots>(sums, combine);
  }
}

// Joins the totals of a row's warps, with one barrier, and then those of its blocks.
template <Team kTeam>
class Exchange {
 public:
  NORMKERN_DEVICE Exchange(const Grid& grid, int part)
      : blocks_(kTeam == Team::kLanes ? 1 : grid.cluster_blocks), part_(part) {
    if (blocks_ == 1) return;
    if (threadIdx.x < 2) cluster::open(mailboxes() + threadIdx.x);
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

// Continues the tree over tiles that arrive one at a time. It works like a binary counter: a level
// holds a total while that bit of the count is set.
template <class Totals, class Combine>
class TileTree {
 public:
  NORMKERN_DEVICE void add(Totals totals) {
    int level = 0;
    for (; count_ >> level & 1; ++level) totals = map(Combine{}, waiting_[level], totals);
    waiting_[level] = totals;
    ++count_;
  }

  NORMKERN_DEVICE Totals total() const {
    Totals totals{};
    for (int level = 0; count_ >> level != 0; ++level) {
      if (count_ >> level & 1) totals = map(Combine{}, waiting_[level], totals);
    }
    return totals;
  }

 private:
  static constexpr int kLevels = 18;
  static_assert(kMaxWidth / (kWarp * kChunk) < 1 << kLevels);

  Totals waiting_[kLevels];
  int count_ = 0;
};

}  // namespace normkern
