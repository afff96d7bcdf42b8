// Instructions that C++ cannot name. The plan never relies on one that the GPU lacks.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define NORMKERN_DEVICE __device__ __forceinline__

namespace normkern {

// Whether this is device code for a GB10 or an RTX 50. The host asks `DeviceLimits` instead.
#if __CUDA_ARCH__ >= 1200
constexpr bool kIsSm12x = true;
#else
constexpr bool kIsSm12x = false;
#endif

// Under dependent launch a kernel starts while the one before it is still writing, so nothing may
// read or write global memory before this returns. That includes weights and scales. A prefetch to
// L2 is safe, as later writes reach it.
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
#endif
  return address;
}

// The compiler loses track of this, and then uses slower instructions that take any memory.
NORMKERN_DEVICE char* in_global_memory(char* address) {
#ifdef __CUDA_ARCH__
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

// In its block. The shuffle tells ptxas that all lanes agree.
NORMKERN_DEVICE int warps_after_this() {
  const unsigned threads_after = (blockDim.y - threadIdx.y) * blockDim.x - threadIdx.x - 1;
  return __shfl_sync(~0u, threads_after / 32, 0);
}

// A whole warp calls this, with one global address and size. Both are multiples of 16.
NORMKERN_DEVICE void prefetch_range_to_l2(uint64_t address, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .pred one; elect.sync _|one, -1;"
      "  @one cp.async.bulk.prefetch.L2.global [%0], %1; }" ::"l"(address),
      "r"(bytes));
#endif
}

// The first reading of each 64 bytes of a kernel's arguments is slow, in each of two caches: one
// for fixed addresses and one for computed ones. This reads them through both.
template <class Arguments>
NORMKERN_DEVICE void warm_constant_caches(const Arguments& arguments, uint32_t not_zero) {
  constexpr unsigned kLine = 16, kLast = sizeof(Arguments) / 4 - 1;
  const auto* const words = reinterpret_cast<const uint32_t*>(&arguments);
  uint32_t bits = not_zero | words[min(threadIdx.x % 32 * kLine, kLast)];
#pragma unroll
  for (unsigned word = 0; word < kLast + kLine; word += kLine) bits |= words[min(word, kLast)];
  if (__any_sync(~0u, bits == 0)) __trap();  // Never, but it keeps the reads.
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

// Within two units in the last place, in one instruction. Subnormal results become zero.
NORMKERN_DEVICE float approximate_exp2(float value) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return exp2f(value);
#endif
}

}  // namespace normkern
