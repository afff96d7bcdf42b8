// The levels of a reduction along a row that is too wide to keep: see reduce.cuh.
//
// Each block walks along its own part of the row, one tile at a time. If a row has several blocks,
// they cannot wait for each other, as they may not all be running. So the program is launched once
// more for each reduction, and each launch does only what lies between one reduction and the next:
//
//   launch 0    work, and the first reduction over the block's part, whose totals it posts
//   launch 1    joins those totals; then more work, and the second reduction
//   ...
#pragma once

#include "common/engine/exchange.cuh"

namespace normkern {

// Room for the totals of any reduction.
using Post = Floats<4>;

struct StreamedGrid : Grid {
  int tiles_per_block;
  int launch = 0;
  Post* posts = nullptr;  // For each reduction, one for each block.

  StreamedGrid(const Grid& grid, const Plan& plan)
      : Grid(grid), tiles_per_block(plan.tiles_per_block) {}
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

// Passes the totals of a row's blocks from one launch to the later ones.
class Relay {
 public:
  // Whether the program has reached the work that belongs to this launch, and not passed it.
  NORMKERN_DEVICE bool is_due(const StreamedGrid& grid) const { return reductions_ == grid.launch; }

  // Takes the totals of the block's part. Gives the row's, if an earlier launch has posted them.
  template <class Totals, class Combine, Team kTeam>
  NORMKERN_DEVICE Totals join(const StreamedGrid& grid, int part, Totals totals, Combine combine,
                              Exchange<kTeam>& exchange) {
    static_assert(sizeof(Totals) <= sizeof(Post));
    if (grid.blocks_per_row == 1) return totals;
    const int reduction = reductions_++;
    const auto post_of = [&](int other_part) -> Totals& {
      const int64_t block = blockIdx.x - part + other_part;
      return reinterpret_cast<Totals&>(grid.posts[block + reduction * int64_t{gridDim.x}]);
    };
    if (reduction == grid.launch && threadIdx.x == 0) post_of(part) = totals;
    if (reduction >= grid.launch) return {};
    const Totals own = threadIdx.x < grid.blocks_per_row ? post_of(threadIdx.x) : Totals{};
    const auto of_warp = [&](float total) { return across_lanes<kWarp>(total, combine); };
    return exchange.join(map(of_warp, own), combine);
  }

 private:
  int reductions_ = 0;
};

}  // namespace normkern
