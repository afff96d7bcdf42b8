// Prints what the engine says of GPU 0, as it does before a binary's first launch there.
#include <cstdio>
#include <exception>

#include "common/engine/device.h"

#ifdef A100_STATUS  // Imagines an A100 whose driver answers with this status.
// The linker's --wrap puts these in place of the CUDA runtime's.
extern "C" cudaError_t __wrap_cudaFuncGetAttributes(cudaFuncAttributes*, const void*) {
  return A100_STATUS;
}

extern "C" cudaError_t __wrap_cudaGetDeviceProperties(cudaDeviceProp* gpu, int) {
  *gpu = {"NVIDIA A100"};
  gpu->major = 8;
  return cudaSuccess;
}

// CUDA 12's name for the same.
extern "C" [[gnu::alias("__wrap_cudaGetDeviceProperties")]] cudaError_t
__wrap_cudaGetDeviceProperties_v2(cudaDeviceProp*, int);
#endif

int main() {
  try {
    normkern::device_limits(0);
  } catch (const std::exception& error) {
    std::puts(error.what());
  }
}
