// Tensors as the kernels see them: rows of one width, each dense, wherever they lie.
#pragma once

#include <cstdint>
#include <functional>

#ifdef __CUDACC__
#define NORMKERN_ANYWHERE __host__ __device__ __forceinline__
#else
#define NORMKERN_ANYWHERE inline
#endif

namespace normkern {

enum class DType : int { kFloat16, kBFloat16, kFloat32 };

NORMKERN_ANYWHERE int bytes_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

constexpr int kLeadingDims = 3;

// What all operands of one call have in common.
struct Shape {
  int64_t rows = 0;
  int width = 0;
  // How many rows one step along the second and the third leading dimension passes, counting from
  // the innermost. Zero where there is no such dimension; otherwise `rows` is below 2^31.
  uint32_t periods[kLeadingDims - 1] = {};
};

// One tensor, or none. Row r starts at
//
//   data + r * stride + r / periods[0] * jumps[0] + r / periods[1] * jumps[1]
//
// which needs neither a remainder nor a branch. A parameter that all rows share has zeros there.
struct Operand {
  char* data = nullptr;
  int width = 0;  // Zero if there is no tensor.
  DType dtype = DType::kFloat32;
  int64_t stride = 0;
  int64_t jumps[kLeadingDims - 1] = {};

  NORMKERN_ANYWHERE explicit operator bool() const { return width != 0; }

  NORMKERN_ANYWHERE bool shared() const { return (stride | jumps[0] | jumps[1]) == 0; }

  NORMKERN_ANYWHERE int element_bytes() const { return bytes_of(dtype); }
  int row_bytes() const { return width * element_bytes(); }

  // Whether each row follows the last in memory.
  bool dense() const { return stride == row_bytes() && (jumps[0] | jumps[1]) == 0; }

  // Whether every row starts on a 16-byte boundary.
  bool aligned() const {
    return (reinterpret_cast<intptr_t>(data) | stride | jumps[0] | jumps[1]) % 16 == 0;
  }
};

// An operand whose rows need not be dense, and may have a part for each head. Its own strides count
// elements.
struct Table {
  Operand rows;
  int64_t head_stride = 0;
  int64_t column_stride = 1;
};

template <class... Operands>
bool all_aligned(const Operands&... operands) {
  return (operands.aligned() && ...);
}

// Where a call runs. The device must be the current one.
struct Stream {
  int device = 0;
  void* handle = nullptr;
  std::function<void*(int64_t bytes)> allocate;

  // Device memory that lasts until the call's kernels have run.
  template <class Item>
  Item* borrow(int64_t count) const {
    return static_cast<Item*>(allocate(count * sizeof(Item)));
  }
};

template <class Int>
NORMKERN_ANYWHERE constexpr Int ceil_div(Int value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
NORMKERN_ANYWHERE constexpr Int round_up(Int value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

NORMKERN_ANYWHERE constexpr int next_power_of_two(int value) {
  int power = 1;
  while (power < value) power *= 2;
  return power;
}

NORMKERN_ANYWHERE constexpr bool is_power_of_two(int value) { return (value & (value - 1)) == 0; }

}  // namespace normkern
