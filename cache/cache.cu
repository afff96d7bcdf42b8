#include "cache/cache.h"
#include "common/engine/launch.cuh"

namespace normkern {
namespace {

constexpr int kThreads = 128;
constexpr int kVectorBytes = sizeof(uint4);

bool has_aligned_rows(const HeadStates& states, int element_bytes) {
  const int64_t steps = states.batch_stride | states.head_stride | states.token_stride;
  return states.column_stride == element_bytes &&
         (reinterpret_cast<intptr_t>(states.data) | steps) % kVectorBytes == 0;
}

// The same write with vectors for its elements, where its layout allows that.
CacheWrite in_vectors(CacheWrite write) {
  const int64_t row_bytes = write.width * write.element_bytes;
  if (row_bytes % kVectorBytes == 0 && has_aligned_rows(write.cache, write.element_bytes) &&
      has_aligned_rows(write.token, write.element_bytes)) {
    write.width = row_bytes / kVectorBytes;
    write.cache.column_stride = write.token.column_stride = write.element_bytes = kVectorBytes;
  }
  return write;
}

NORMKERN_ANYWHERE int64_t elements_of(const CacheWrite& write) {
  return write.batch * write.heads * write.width;
}

template <class Element>
NORMKERN_DEVICE void copy(char* to, const char* from) {
  *reinterpret_cast<Element*>(to) = *reinterpret_cast<const Element*>(from);
}

// A thread copies one element. The grid's first row has the keys, and its second the values.
__global__ void write_cache_kernel(const __grid_constant__ CacheWrite keys,
                                   const __grid_constant__ CacheWrite values,
                                   const int64_t* position, int64_t first) {
  const CacheWrite& write = blockIdx.y == 0 ? keys : values;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const bool exists = index < elements_of(write);
  char *to = nullptr, *from = nullptr;
  if (exists) {
    const int64_t row = index / write.width, column = index % write.width;
    const int64_t sample = row / write.heads, head = row % write.heads;
    const auto address = [&](const HeadStates& states) {
      return states.data + sample * states.batch_stride + head * states.head_stride +
             column * states.column_stride;
    };
    to = address(write.cache), from = address(write.token);
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (!exists) return;
  const int64_t slot = (*position - first) % write.capacity;
  to += (slot < 0 ? slot + write.capacity : slot) * write.cache.token_stride;
  if (write.element_bytes == kVectorBytes) {
    copy<uint4>(to, from);
  } else if (write.element_bytes == 4) {
    copy<uint32_t>(to, from);
  } else {
    copy<uint16_t>(to, from);
  }
}

}  // namespace

void write_cache(const CacheWrite& keys, const CacheWrite& values, const int64_t* position,
                 int64_t first, Stream stream) {
  const CacheWrite k = in_vectors(keys), v = in_vectors(values);
  const int64_t blocks = ceil_div(std::max(elements_of(k), elements_of(v)), kThreads);
  if (blocks > INT_MAX) throw std::invalid_argument("key has too many elements for one launch");
  if (blocks == 0) return;
  Launcher::on(stream).kernel(write_cache_kernel, dim3(blocks, 2), dim3(kThreads), 1, 0, k, v,
                              position, first);
}

}  // namespace normkern
