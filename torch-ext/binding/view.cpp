#include "torch-ext/binding/view.h"

#include <algorithm>
#include <vector>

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

View View::half(int index) const {
  View part = *this;
  if (!part) return part;
  part.width = width / 2;
  part.first_column = index * part.width;
  part.data += part.first_column * stride_bytes(rank - 1);
  return part;
}

Tensor View::new_tensor(int64_t dims, const int64_t* shape, int64_t last, int32_t type) const {
  std::vector<int64_t> sizes_and_strides(2 * dims);
  int64_t* const new_sizes = sizes_and_strides.data();
  int64_t* const new_strides = new_sizes + dims;
  int64_t stride = 1;
  for (int64_t dim = dims - 1; dim >= 0; --dim) {
    new_sizes[dim] = dim == dims - 1 ? last : shape[dim];
    new_strides[dim] = stride;
    stride *= std::max<int64_t>(new_sizes[dim], 1);
  }
  int32_t device_type;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor->get(), &device_type));
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(dims, new_sizes, new_strides, type, device_type,
                                                  tensor->get_device_index(), &handle));
  return Tensor(handle);
}

}  // namespace normkern
