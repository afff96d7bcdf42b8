// A team's row in shared memory. A norm gives each thread neighbouring columns and a rotation gives
// it pairs, so a fused kernel passes the row through here.
#pragma once

#include "common/engine/launch.cuh"

namespace normkern {

template <class T, class Row>
struct Stage {
  // For each thread. Ragged stores use the same memory, and this keeps each team to its own part.
  static constexpr int kBytes = std::max<int>(Row::Access::template kStagingBytes<Row::kSlots>,
                                              Row::kSlots * sizeof(Chunk<T>));

  static NORMKERN_DEVICE char* start() {
    return dynamic_shared_memory() + threadIdx.y * blockDim.x * kBytes;
  }

  static NORMKERN_DEVICE Vectors<T>& at(Slot slot) {
    return reinterpret_cast<Vectors<T>*>(start())[slot.column / kChunk];
  }

  static NORMKERN_DEVICE void wait_for_team() {
    if (blockDim.x > kWarp) return __syncthreads();
    __syncwarp();
  }
};

// A team's shared memory belongs to one block, so its row cannot be spread over a cluster.
inline Launcher staging_launcher(const Shape& shape, Workload work, bool aligned, Stream stream,
                                 const LargeInputs& inputs) {
  work.reductions = 1;
  Launcher launch{shape, work, aligned, stream, inputs};
  launch.device.cluster_blocks = 1;
  return launch;
}

}  // namespace normkern
