#include "common/engine/launch.cuh"
#include "quantize/overflow.h"

namespace normkern {
namespace {

constexpr int kThreads = 256;
constexpr float kFp8Headroom = 512.0f;  // The power of two above the largest code.

__global__ void show_overflow_kernel(const float* scales, float* shown, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (index < count) shown[index] = scales[index] * kFp8Headroom * (1 / kFp8Headroom);
}

}  // namespace

void show_overflow(const float* scales, float* shown, int64_t count, Stream stream) {
  const int64_t blocks = ceil_div(count, kThreads);
  if (blocks > INT_MAX) throw std::invalid_argument("input has too many rows for one launch");
  Launcher::on(stream).kernel(show_overflow_kernel, dim3(blocks), dim3(kThreads), 1, 0, scales,
                              shown, count);
}

}  // namespace normkern
