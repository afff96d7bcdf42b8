// Has L2 fetch the inputs a few megabytes ahead of the blocks that read them.
//
// A block has no loads in flight while it computes, and none while one kernel hands over to the
// next. This keeps DRAM busy at those times. L2 is coherent, so it cannot change a result, even
// while the previous kernel is still writing.
#pragma once

#include <array>

#include "common/engine/hardware.cuh"
#include "common/engine/plan.h"
#include "common/operand.h"

namespace normkern {

constexpr int kMostLargeInputs = 3;

// Those of a call's operands that are as large as its input. Any may be absent.
using LargeInputs = std::array<Operand, kMostLargeInputs>;

class Lookahead {
 public:
  Lookahead(const LargeInputs& inputs, int64_t rows, const Workload& work, const Plan& plan,
            const DeviceLimits& device) {
    int all_bytes = 0;
    for (const Operand& input : inputs) all_bytes += input.row_bytes();
    const std::optional<Lead> lead = plan_lead(work, plan, all_bytes, device);
    if (!lead) return;
    from_row_ = lead->first_row;
    for (const Operand& input : inputs) {
      if (!input || !input.dense()) continue;
      const auto data = reinterpret_cast<uintptr_t>(input.data);
      const unsigned row_bytes = input.row_bytes();
      const unsigned share = ceil_div(plan.rows_per_block * row_bytes, plan.blocks_per_row);
      tracks_[count_++] = {data + lead->rows * row_bytes + kGrain - 1, data + rows * row_bytes,
                           row_bytes, round_up(share, kGrain)};
    }
  }

  // What the block that has part `part` of the rows from `first_row` on fetches of one input.
#pragma nv_exec_check_disable
  template <class Function>
  NORMKERN_ANYWHERE void with_range(int input, int64_t first_row, unsigned part,
                                    Function function) const {
    if (input >= count_) return;
    const Track& track = tracks_[input];
    const uint64_t first =
        (track.start + first_row * track.row_bytes + part * track.share) / kGrain * kGrain;
    if (first + track.share <= track.end) function(first, track.share);
  }

  NORMKERN_ANYWHERE bool covers(int64_t first_row) const { return first_row >= from_row_; }

  // A warp takes one input. The last warps do, as they have the fewest columns.
  NORMKERN_DEVICE void fetch(int64_t first_row, unsigned part) const {
    if (covers(first_row))
      with_range(warps_after_this(), first_row, part,
                 [](uint64_t first, unsigned bytes) { prefetch_range_to_l2(first, bytes); });
  }

 private:
  static constexpr int kGrain = 16;  // Of a prefetch's address and size.

  // The blocks pass along an input in order, each fetching as many bytes as it reads.
  struct Track {
    uint64_t start, end;
    unsigned row_bytes, share;
  };

  int64_t from_row_ = INT64_MAX;
  int count_ = 0;
  Track tracks_[kMostLargeInputs] = {};
};

}  // namespace normkern
