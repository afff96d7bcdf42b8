// Copies to shared memory that go on while a block multiplies.
#pragma once

#include "common/engine/launch.cuh"
#include "linear/plan.h"

namespace normkern {

// Starts the copy of 16 bytes. Unless they exist, it writes zeros and reads nothing.
NORMKERN_DEVICE void start_copy(char* to, const char* from, bool exists) {
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

// Ends the copies for one stage.
NORMKERN_DEVICE void commit_stage() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// For the whole block, until at most that many stages are still on their way.
template <int kPending>
NORMKERN_DEVICE void wait_for_stages() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  __syncthreads();
}

// For a kernel whose shared memory is a `Memory`.
template <class Memory, class... Parameters, class... Arguments>
void launch_tiles(void (*kernel)(Parameters...), dim3 blocks, const Launcher& launcher,
                  const Arguments&... arguments) {
  static_assert(sizeof(Memory) <= 99 * 1024, "A GB10 has no more for a block.");
  check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Memory)));
  launcher.kernel(kernel, blocks, dim3(kBlockThreads), 1, sizeof(Memory), arguments...);
}

}  // namespace normkern
