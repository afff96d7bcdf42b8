// Instructions that C++ cannot name. The plan never relies on one that the GPU lacks.
#pragma once

#include <cuda_runtime.h>

#define NORMKERN_DEVICE __device__ __forceinline__

namespace normkern {

// Under dependent launch a kernel starts while the one before it is still writing, so nothing may
// read or write global memory before this returns. That includes weights and scales.
NORMKERN_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

NORMKERN_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Has the compiler compute a global address here, once. Left alone, it moves the arithmetic into
// the branch of each access, where it delays the access.
NORMKERN_DEVICE char* computed_now(char* address) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
#endif
  return address;
}

#ifdef __CUDACC__
NORMKERN_DEVICE char* dynamic_shared_memory() {
  extern __shared__ uint4 vectors[];
  return reinterpret_cast<char*>(vectors);
}
#endif

NORMKERN_DEVICE void prefetch_to_l2(const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Within one unit in the last place, in one instruction. Subnormal numbers count as zero.
NORMKERN_DEVICE float approximate_reciprocal(float value) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1.0f / value;
#endif
}

}  // namespace normkern
