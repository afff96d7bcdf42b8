#include "torch-ext/binding/layout.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

namespace normkern {
namespace {

DType dtype_of(const View& view) {
  if (view.element_bytes == 4) return DType::kFloat32;
  return view.dtype == aoti_torch_dtype_bfloat16() ? DType::kBFloat16 : DType::kFloat16;
}

}  // namespace

Stream Layout::current_stream(int device) {
  Stream stream{device};
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream.handle));
  return stream;
}

Shape Layout::arrange() {
  for (Entry& entry : entries_) {
    const View& view = entry.view;
    if (view.width > 1 && view.strides[view.rank - 1] != 1) replace(entry, view);
  }
  if (const std::optional<Shape> shape = merge_dimensions()) return *shape;

  for (Entry& entry : entries_) {
    const View& view = entry.view;
    const bool flat = view.rows() == input_.rows() && view.tensor->is_contiguous();
    if (!flat && view.rows() > 1) replace(entry, input_);
  }
  return merge_dimensions().value();
}

// Merges each leading dimension into the one inside it wherever every tensor allows that.
// Gives up if too many remain.
std::optional<Shape> Layout::merge_dimensions() {
  int64_t dims[kLeadingDims],
      sizes[kLeadingDims];  // The innermost of each run, and the run's size.
  int count = 0;
  for (int64_t dim = input_.rank - 2; dim >= 0; --dim) {
    if (input_.size(dim) == 1) continue;
    const auto continues_run = [&](const Entry& entry) {
      return stride_along(entry.view, dim) ==
             stride_along(entry.view, dims[count - 1]) * sizes[count - 1];
    };
    if (count > 0 && std::all_of(entries_.begin(), entries_.end(), continues_run)) {
      sizes[count - 1] *= input_.size(dim);
    } else if (count < kLeadingDims) {
      dims[count] = dim;
      sizes[count++] = input_.size(dim);
    } else {
      return std::nullopt;
    }
  }

  Shape shape{input_.rows(), static_cast<int>(input_.width)};
  if (count > 1 && shape.rows > INT32_MAX) return std::nullopt;
  for (int run = 1; run < count; ++run) {
    shape.periods[run - 1] = sizes[run - 1] * (run == 1 ? 1 : shape.periods[run - 2]);
  }
  for (const auto& [view, operand, written] : entries_) {
    *operand = {view.data, shape.width, dtype_of(view)};
    if (count > 0) operand->stride = stride_along(view, dims[0]);
    for (int run = 1; run < count; ++run) {
      operand->jumps[run - 1] =
          stride_along(view, dims[run]) - stride_along(view, dims[run - 1]) * sizes[run - 1];
    }
  }
  return shape;
}

// In bytes, along a dimension of the input.
int64_t Layout::stride_along(const View& view, int64_t dim) const {
  const int64_t own = dim - (input_.rank - view.rank);
  return own < 0 || view.sizes[own] == 1 ? 0 : view.stride_bytes(own);
}

void Layout::replace(Entry& entry, const View& shape) {
  const View& view = entry.view;
  Tensor whole = *view.tensor;
  StandIn& stand_in = stand_ins_.emplace_back(
      StandIn{torch::stable::narrow(whole, -1, view.first_column, view.width),
              view.new_tensor(shape.rank, shape.sizes, shape.width, view.dtype), entry.written});
  if (!entry.written) torch::stable::copy_(stand_in.dense, stand_in.original);
  entry.view = View(view.name, stand_in.dense);
}

void Layout::copy_back() {
  for (StandIn& stand_in : stand_ins_) {
    if (stand_in.written) torch::stable::copy_(stand_in.original, stand_in.dense);
  }
}

}  // namespace normkern
