// A tensor argument, with what the checks and the layout ask about it read once.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "common/operand.h"

namespace normkern {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = std::vector<int64_t>;

struct View {
  const char* name;
  const Tensor* tensor = nullptr;  // Null for an optional argument that was not given.
  char* data = nullptr;
  int64_t rank = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  int64_t first_column = 0;  // With `width`, the part of the last dimension that is meant.
  int64_t width = 0;
  // torch's own number. The stable ScalarType of 2.10 cannot name every dtype that arrives here.
  int32_t dtype = 0;
  int64_t element_bytes = 0;

  explicit View(const char* name) : name(name) {}
  View(const char* name, const Tensor& tensor);
  View(const char* name, const OptionalTensor& tensor) : name(name) {
    if (tensor) *this = View(name, *tensor);
  }

  explicit operator bool() const { return tensor != nullptr; }

  int64_t size(int64_t dim) const { return dim == rank - 1 ? width : sizes[dim]; }
  int64_t stride_bytes(int64_t dim) const { return strides[dim] * element_bytes; }
  int64_t rows() const;
  DType kernel_dtype() const;

  // Its first row, as an operand that all rows share.
  Operand shared_row() const { return {data, static_cast<int>(width), kernel_dtype()}; }

  // The sizes of the leading dimensions, and then `last`.
  Sizes shape_with(int64_t last) const;

  // Part `index` of the last dimension's two halves.
  View half(int index) const;

  // New tensors on this device. They are contiguous unless `new_strides` are given.
  Tensor new_tensor(const Sizes& shape, int32_t type, const int64_t* new_strides = nullptr) const;
  Tensor new_like() const { return new_tensor(shape_with(width), dtype); }
  OptionalTensor new_like_if(bool wanted) const;

  // With `keeps_layout` its dimensions lie in memory in this one's order, as in `empty_like`.
  Tensor new_like(int32_t type, bool keeps_layout) const;
};

}  // namespace normkern
