// The launch as a kernel sees it. threadIdx.x runs along a row and threadIdx.y across rows.
#pragma once

#include "common/engine/hardware.cuh"
#include "common/engine/lookahead.cuh"
#include "common/engine/plan.h"
#include "common/operand.h"

namespace normkern {

// Division by a number that the host knows, as a multiplication. Both must be below 2^31, and
// dividing by zero gives zero.
class Divisor {
 public:
  explicit Divisor(uint32_t divisor) {
    if (divisor == 0) return;
    while (divisor > 1u << (shift_ - 31)) ++shift_;
    inverse_ = ceil_div(uint64_t{1} << shift_, divisor);
  }

  NORMKERN_ANYWHERE uint32_t divide(uint32_t value) const {
    return uint64_t{value} * inverse_ >> shift_;
  }

 private:
  uint32_t inverse_ = 0;
  unsigned shift_ = 31;
};

struct Grid {
  int64_t rows;
  int width;
  int covered_width;  // At least `width`: a store may have padding to write.
  float inverse_width;
  int blocks_per_row;
  int cluster_blocks;
  int64_t rows_per_pass;  // Of the whole grid.
  Divisor by_blocks_per_row;
  Divisor by_period[kLeadingDims - 1];
  bool has_periods, warms_up;
  Lookahead lookahead;

  Grid(const Shape& shape, const Workload& work, const Plan& plan, const Lookahead& lookahead)
      : rows(shape.rows),
        width(shape.width),
        covered_width(work.width),
        inverse_width(1.0f / shape.width),
        blocks_per_row(plan.blocks_per_row),
        cluster_blocks(plan.clustered ? plan.blocks_per_row : 1),
        rows_per_pass(plan.row_groups * plan.rows_per_block),
        by_blocks_per_row(plan.blocks_per_row),
        by_period{Divisor(shape.periods[0]), Divisor(shape.periods[1])},
        has_periods(shape.periods[0] != 0),
        warms_up(plan.warms_up),
        lookahead(lookahead) {}
};

// A thread's place among those of its warp that share its row.
NORMKERN_DEVICE int team_lane() { return threadIdx.x % kWarp; }

// One chunk of a thread's share.
struct Slot {
  int index;
  int column;
  int offset;  // Columns since the thread's first slot.

  // Written so that all slots share a register, and differ by a constant in the instruction.
  NORMKERN_DEVICE int first_column() const { return column - offset; }
  NORMKERN_DEVICE bool lies_within(int width) const { return offset < width - first_column(); }
};

// A Tiling, for the compiler. A register limit, where given, replaces the program's: it decides how
// many blocks share a multiprocessor. A second one raises it on sm_12x.
template <Team kTeamKind, int kSlotCount, int kRegisterLimit = 0, int kSm12xLimit = 0>
struct Tiles {
  static constexpr int kRegisters = kRegisterLimit;
  static constexpr int kSm12xRegisters = kSm12xLimit;
  static constexpr Team kTeam = kTeamKind;
  static constexpr int kSlots = kSlotCount;
  static_assert(kTeam == Team::kLanes || is_power_of_two(kSlots),
                "only the top of the tree may be uneven");

  // The threads of a warp that share a row.
  static NORMKERN_DEVICE int lanes() {
    if constexpr (kTeam == Team::kLanes) return blockDim.x;
    return kTeam == Team::kFlexible ? min(blockDim.x, kWarp) : kWarp;
  }

  // A warp's slots follow one another along the row.
  static NORMKERN_DEVICE Slot slot(int first_column, int index) {
    const int offset = index * lanes() * kChunk;
    return {index, first_column + offset, offset};
  }
};

template <int kSlots, int kRegisters = 0, int kSm12xRegisters = 0>
using Lanes = Tiles<Team::kLanes, kSlots, kRegisters, kSm12xRegisters>;
template <int kSlots, int kRegisters = 0, int kSm12xRegisters = 0>
using Warps = Tiles<Team::kWarps, kSlots, kRegisters, kSm12xRegisters>;
template <int kSlots, int kRegisters = 0, int kSm12xRegisters = 0>
using Flexible = Tiles<Team::kFlexible, kSlots, kRegisters, kSm12xRegisters>;

// One row of one operand. Rows past the last, and absent operands, have width 0.
struct Span {
  char* data;
  int width;
};

}  // namespace normkern
