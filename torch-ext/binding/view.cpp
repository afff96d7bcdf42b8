#include "torch-ext/binding/view.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

namespace normkern {

View::View(const char* name, const Tensor& given) : name(name), tensor(&given) {
  data = static_cast<char*>(given.data_ptr());
  rank = given.dim();
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(given.get(), &sizes));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(given.get(), &strides));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(given.get(), &dtype));
  width = rank == 0 ? 1 : sizes[rank - 1];
  element_bytes = aoti_torch_dtype_element_size(dtype);
}

int64_t View::rows() const {
  int64_t count = 1;
  for (int64_t dim = 0; dim < rank - 1; ++dim) count *= sizes[dim];
  return count;
}

DType View::kernel_dtype() const {
  if (element_bytes != 2) return DType::kFloat32;
  return dtype == aoti_torch_dtype_bfloat16() ? DType::kBFloat16 : DType::kFloat16;
}

Sizes View::shape_with(int64_t last) const {
  Sizes shape(sizes, sizes + rank);
  shape.back() = last;
  return shape;
}

View View::half(int index) const {
  View part = *this;
  if (!part || rank == 0) return part;
  part.width = width / 2;
  part.first_column = index * part.width;
  part.data += part.first_column * stride_bytes(rank - 1);
  return part;
}

Tensor View::new_tensor(const Sizes& shape, int32_t type, const int64_t* new_strides) const {
  Sizes contiguous(shape.size(), 1);
  for (size_t dim = shape.size() - 1; dim > 0; --dim) {
    contiguous[dim - 1] = contiguous[dim] * std::max<int64_t>(shape[dim], 1);
  }
  int32_t device_type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor->get(), &device_type));
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      shape.size(), shape.data(), new_strides ? new_strides : contiguous.data(), type, device_type,
      tensor->get_device_index(), &handle));
  return Tensor(handle);
}

OptionalTensor View::new_like_if(bool wanted) const {
  return wanted && tensor ? OptionalTensor(new_like()) : std::nullopt;
}

Tensor View::new_like(int32_t type, bool keeps_layout) const {
  if (!keeps_layout || tensor->is_contiguous()) return new_tensor(shape_with(width), type);
  // The stable ABI's empty_like takes no dtype.
  const Tensor same = torch::stable::empty_like(*tensor);
  return type == dtype ? same : new_tensor(shape_with(width), type, View(name, same).strides);
}

}  // namespace normkern
