#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <stdexcept>
#include <string>

#include "common/engine/device.h"

namespace normkern {
namespace {

constexpr int kMaxDevices = 128;  // PyTorch's device index is a signed byte.

std::atomic<int> imposed_multiprocessors{0};
std::atomic<int> imposed_cluster_blocks{0};
std::atomic<bool> imposed_sm_12x{false};

__global__ void probe() {}

std::string missing_code_message(const cudaDeviceProp& gpu) {
  std::string message = std::string("normkern has no code for ") + gpu.name + " (sm_" +
                        std::to_string(10 * gpu.major + gpu.minor) + "); it was built for";
  for (int target : {__CUDA_ARCH_LIST__}) message += " sm_" + std::to_string(target / 10);
  return message;
}

// A driver runs machine code from any toolkit of its major version, but no PTX newer than itself.
std::string old_driver_advice() {
  return " This build has only PTX for the GPU, which needs a driver for CUDA " +
         std::to_string(CUDART_VERSION / 1000) + "." + std::to_string(CUDART_VERSION % 1000 / 10) +
         " or later. Update the driver, or compile for this GPU with "
         "get_kernel(repo_id, revision=\"v1-jit\", trust_remote_code=True).";
}

int resident_clusters(unsigned blocks, const cudaDeviceProp& gpu) {
  // With all the shared memory, no two blocks share a multiprocessor.
  const size_t bytes = gpu.sharedMemPerBlockOptin;
  check_cuda(cudaFuncSetAttribute(probe, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  cudaLaunchAttribute size{cudaLaunchAttributeClusterDimension};
  size.val.clusterDim = {blocks, 1, 1};
  const cudaLaunchConfig_t config{dim3(blocks), dim3(kWarp), bytes, nullptr, &size, 1};
  int count = 0;
  check_cuda(cudaOccupancyMaxActiveClusters(&count, probe, &config));
  return count;
}

DeviceLimits query(int device) {
  cudaDeviceProp gpu;
  check_cuda(cudaGetDeviceProperties(&gpu, device));
  cudaFuncAttributes code;
  const cudaError_t status = cudaFuncGetAttributes(&code, probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    throw std::runtime_error(missing_code_message(gpu));
  }
  check_cuda(status);

  // The code counts, not the GPU: older PTX runs on new GPUs but lacks their instructions.
  const bool hopper_code = code.ptxVersion >= 90;
  // Clusters are unconfirmed on the GB10, and the blocks' own loads should keep its slower memory
  // busy. So clusters and fetching ahead are kept to the data-centre GPUs.
  const bool data_centre = hopper_code && gpu.major <= 10;
  DeviceLimits limits{gpu.multiProcessorCount, 1, hopper_code, data_centre ? gpu.l2CacheSize : 0};
  limits.sm_12x = code.ptxVersion >= 120;
  limits.multiplies_bf16 = code.ptxVersion >= 80;
  limits.data_centre = data_centre;
  // A partition of a GPU may have no room for the largest.
  for (int blocks = 2; data_centre && blocks <= kMaxClusterBlocks; ++blocks) {
    limits.resident_clusters[blocks] = resident_clusters(blocks, gpu);
    if (limits.resident_clusters[blocks] > 0) limits.cluster_blocks = blocks;
  }
  return limits;
}

}  // namespace

DeviceLimits device_limits(int device) {
  static std::mutex mutex;
  static std::optional<DeviceLimits> known[kMaxDevices];
  const std::lock_guard<std::mutex> lock(mutex);
  if (!known[device]) known[device] = query(device);

  DeviceLimits limits = *known[device];
  if (const int count = imposed_multiprocessors) limits.multiprocessors = count;
  if (const int count = imposed_cluster_blocks) {
    limits.cluster_blocks = std::min(limits.cluster_blocks, count);
    limits.data_centre &= count > 1;  // No other GPU uses clusters.
    if (!limits.data_centre) limits.l2_bytes = 0;
  }
  limits.sm_12x |= imposed_sm_12x;
  return limits;
}

void impose_limits(int multiprocessors, int cluster_blocks, bool sm_12x) {
  imposed_multiprocessors = multiprocessors;
  imposed_cluster_blocks = cluster_blocks;
  imposed_sm_12x = sm_12x;
}

void check_cuda(int status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or PyTorch would report it again, against its next launch.
  std::string message =
      std::string("normkern: CUDA error: ") + cudaGetErrorString(static_cast<cudaError_t>(status));
  if (status == cudaErrorUnsupportedPtxVersion) message += old_driver_advice();
  throw std::runtime_error(message);
}

}  // namespace normkern
