// Sorts the slots by expert, in one launch and in a stable order.
//
// Each expert has a block, which reads the whole index twice: once to count, and once to place.
#include "common/engine/launch.cuh"
#include "experts/experts.h"

namespace normkern {
namespace {

constexpr int kWarps = 32;
constexpr int kLoadsAtOnce = 8;

// Calls `visit(slot, expert)` in all lanes, for this warp's run of the slots.
template <class Visit>
NORMKERN_DEVICE void for_own_slots(const Routing& routing, Visit visit) {
  const int run = round_up(ceil_div(routing.slots(), kWarps), kWarp);
  const int begin = threadIdx.y * run, end = min(begin + run, routing.slots());
  for (int first = begin; first < end; first += kLoadsAtOnce * kWarp) {
    int experts[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int slot = first + i * kWarp + threadIdx.x;
      experts[i] = slot < end ? routing.expert_of(slot) : -1;
    }
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) visit(first + i * kWarp + threadIdx.x, experts[i]);
  }
}

__global__ void __launch_bounds__(kWarps* kWarp)
    sort_kernel(const __grid_constant__ Routing routing, SortedSlots sorted) {
  __shared__ int of_earlier_experts[kWarps], of_this_expert[kWarps];
  const int expert = blockIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();

  int earlier = 0, own = 0;
  for_own_slots(routing, [&](int, int other) {
    earlier += __popc(__ballot_sync(~0u, other >= 0 && other < expert));
    own += __popc(__ballot_sync(~0u, other == expert));
  });
  if (threadIdx.x == 0)
    of_earlier_experts[threadIdx.y] = earlier, of_this_expert[threadIdx.y] = own;
  __syncthreads();

  int start = 0, count = 0, before = 0;
  for (int warp = 0; warp < kWarps; ++warp) {
    start += of_earlier_experts[warp];
    count += of_this_expert[warp];
    before += warp < threadIdx.y ? of_this_expert[warp] : 0;
  }
  for_own_slots(routing, [&](int slot, int other) {
    const unsigned chosen = __ballot_sync(~0u, other == expert);
    const int place = start + before + __popc(chosen & ((1u << threadIdx.x) - 1));
    if (other == expert) sorted.slots[place] = slot, sorted.places[slot] = place;
    before += __popc(chosen);
  });

  // Starting each expert's tiles here leaves room for its last, partial one, whatever came before.
  const int end = start + count, first_tile = start / kTileSlots + expert;
  const int end_tile =
      expert + 1 < routing.experts ? end / kTileSlots + expert + 1 : sorted.tile_count;
  const int thread = threadIdx.y * kWarp + threadIdx.x;
  for (int tile = first_tile + thread; tile < end_tile; tile += kWarps * kWarp) {
    const int first = start + (tile - first_tile) * kTileSlots;
    sorted.tiles[tile] = {expert, first, min(end - first, kTileSlots)};
  }
  if (thread == 0) sorted.ends[expert] = end;
}

}  // namespace

SortedSlots sort_by_expert(const Routing& routing, int* buffer, Stream stream) {
  SortedSlots sorted;
  sorted.ends = buffer;
  sorted.slots = sorted.ends + routing.experts;
  sorted.places = sorted.slots + routing.slots();
  sorted.tiles = reinterpret_cast<SlotTile*>(sorted.places + routing.slots());
  sorted.tile_count = SortedSlots::tiles_for(routing);
  Launcher::on(stream).kernel(sort_kernel, dim3(routing.experts), dim3(kWarp, kWarps), 1, 0,
                              routing, sorted);
  return sorted;
}

}  // namespace normkern
