// The product for a few slots, which need no sorting.
//
// There is a block for each slot and each group of rows. The first block of an expert's slots also
// takes the next seven, whose own blocks end at once. So each chosen expert is read once.
#pragma once

#include "common/engine/launch.cuh"
#include "experts/rows.cuh"

namespace normkern {

constexpr int kTeamSlots = 8;  // One tile of tokens.
constexpr int kWindow = 256;   // A block looks for them among this many slots.

struct SlotTeam {
  int expert, count;
  int slots[kTeamSlots];

  // One warp calls this. The team is empty if another block has the slot.
  NORMKERN_DEVICE void find(const Routing& routing, int slot) {
    const int first = slot / kWindow * kWindow + threadIdx.x, own = routing.expert_of(slot);
    int experts[kWindow / kWarp];
#pragma unroll
    for (int i = 0; i < kWindow / kWarp; ++i) {
      const int other = first + i * kWarp;
      experts[i] = other < routing.slots() ? routing.expert_of(other) : -1;
    }
    int earlier = 0, found = 0;
#pragma unroll
    for (int i = 0; i < kWindow / kWarp; ++i) {
      const int other = first + i * kWarp;
      const bool joins = experts[i] == own && other >= slot;
      earlier += __popc(__ballot_sync(~0u, experts[i] == own && other < slot));
      const unsigned joining = __ballot_sync(~0u, joins);
      const int place = found + __popc(joining & ((1u << threadIdx.x) - 1));
      if (joins && place < kTeamSlots) slots[place] = other;
      found += __popc(joining);
    }
    if (threadIdx.x > 0) return;
    expert = own;
    count = own >= 0 && earlier % kTeamSlots == 0 ? min(found, kTeamSlots) : 0;
  }

  // Past the end it repeats the last, whose sums are then dropped.
  NORMKERN_DEVICE int slot(int member) const { return slots[min(member, count - 1)]; }
};

// Where the warps of a block leave their sums.
template <int kRows>
struct Posts {
  static constexpr int kStride = kRows + 4;  // The lanes then write to different banks.
  static constexpr int kBytesForWarp = kTeamSlots * kStride * sizeof(float);

  NORMKERN_DEVICE float& at(int split, int member, int row) const {
    float* const floats = reinterpret_cast<float*>(dynamic_shared_memory());
    return floats[(split * kTeamSlots + member) * kStride + row];
  }

  // A lane's part of a tile, for those two of the block's rows.
  NORMKERN_DEVICE void post(const Sums& sums, int upper, int lower) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      at(threadIdx.y, threadIdx.x % 4 * 2 + i % 2, i < 2 ? upper : lower) = sums.at[i];
    }
  }
};

// A `Multiplier` waits for the previous kernel, and posts the sums of its `kRows` rows.
template <class Multiplier>
__global__ void __launch_bounds__(Multiplier::kMostWarps* kWarp, Multiplier::kLeastBlocks)
    few_slots_kernel(const __grid_constant__ Projection projection) {
  constexpr int kRows = Multiplier::kRows;
  const Stack& stack = projection.stack;
  __shared__ SlotTeam team;
  // The launch for `down` starts only when that for `gate_up` is past its wait. So it may read the
  // index at once, and have its weights fetched meanwhile.
  if (projection.is_gated) wait_for_previous_kernel();
  const unsigned slots = projection.routing.slots();
  if (threadIdx.y == 0) team.find(projection.routing, blockIdx.x % slots);
  __syncthreads();
  if (team.count == 0) return wait_for_previous_kernel();

  const Weight weight = stack.weight_of(team.expert);
  const BlockRows<kRows> rows{projection, int(blockIdx.x / slots)};
  const int thread = threadIdx.y * kWarp + threadIdx.x, threads = blockDim.y * kWarp;
  const float* const row_scale = weight.row_scale(rows.row(thread % kRows));
  if (row_scale && thread < kRows) prefetch_to_l2(row_scale);
  const Posts<kRows> posts;
  Multiplier::run(projection, weight, rows, team, posts);
  __syncthreads();

  const DType dtype = projection.dtype();
  for (int i = thread; i < team.count * rows.outputs(); i += threads) {
    const int member = i / rows.outputs(), own = i % rows.outputs();
    const int output = rows.first_output() + own;
    if (output >= projection.output_width()) continue;
    const auto product = [&](int row) {
      const float scale = scale_of(weight, rows.row(row));
      const float bias = bias_of(stack, team.expert, rows.row(row));
      float sum = 0.0f;
      for (int split = 0; split < blockDim.y; ++split) sum += posts.at(split, member, row);
      return rounded(rounded(sum * Multiplier::kUnit * scale, dtype) + bias, dtype);
    };
    const float value =
        projection.is_gated
            ? gated(product(rows.gate_of(own)), product(rows.up_of(own)), projection.gating, dtype)
            : product(own);
    write(projection.output, int64_t{team.slots[member]} * projection.output_width() + output,
          dtype, value);
  }
}

template <class Multiplier>
void launch_few(const Projection& projection, int splits, const Launcher& launcher) {
  constexpr int kRows = Multiplier::kRows;
  const int64_t blocks =
      int64_t{BlockRows<kRows>::groups_in(projection)} * projection.routing.slots();
  launcher.kernel(few_slots_kernel<Multiplier>, dim3(blocks), dim3(kWarp, splits), 1,
                  splits * Posts<kRows>::kBytesForWarp, projection);
}

}  // namespace normkern
