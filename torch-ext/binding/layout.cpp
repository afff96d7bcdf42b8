#include "torch-ext/binding/layout.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

namespace normkern {
namespace {

// The leading dimensions that have more than one element, the innermost first.
Sizes leading_dimensions(const View& input, RowOrder order) {
  Sizes dims;
  dims.reserve(input.rank);
  for (int64_t dim = input.rank - 2; dim >= 0; --dim) {
    if (input.sizes[dim] == 1) continue;
    const auto is_outer = [&](int64_t other) {
      return order != RowOrder::kLogical && input.strides[other] > input.strides[dim];
    };
    dims.insert(std::find_if(dims.begin(), dims.end(), is_outer), dim);
  }
  return dims;
}

}  // namespace

Stream Layout::current_stream(int device) {
  Stream stream{device};
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream.handle));
  // torch's allocator hands freed memory only to later work on the same stream.
  stream.allocate = [this](int64_t bytes) {
    return borrowed_.emplace_back(input_.new_tensor({bytes}, aoti_torch_dtype_uint8())).data_ptr();
  };
  return stream;
}

Shape Layout::arrange() {
  for (Entry& entry : entries_) {
    const View& view = entry.view;
    if (!entry.table && view.width > 1 && view.strides[view.rank - 1] != 1) {
      replace(entry, view.shape_with(view.width));
    }
  }
  if (const std::optional<Shape> shape = merge_dimensions(order_)) return *shape;

  for (Entry& entry : entries_) {
    const View& view = entry.view;
    const bool flat = !entry.table && view.rows() == input_.rows() && view.tensor->is_contiguous();
    if (flat || view.rows() == 1) continue;
    Sizes shape = input_.shape_with(view.width);
    if (entry.row_rank == 2) shape.insert(shape.end() - 1, view.sizes[view.rank - 2]);
    replace(entry, shape);
  }
  return merge_dimensions(RowOrder::kLogical).value();
}

Sizes Layout::ordered_dimensions(RowOrder order) const {
  // A sample with this many elements pushes a table's row out of L2 before the next one needs it.
  // Shorter ones run one after the other, because only consecutive rows are prefetched.
  constexpr int64_t kLongSample = 1 << 23;
  Sizes dims = leading_dimensions(input_, order);
  if (order != RowOrder::kForTables) return dims;
  const auto shares_tables = [&](int64_t dim) {
    const auto differs = [&](const Entry& entry) {
      return entry.table && stride_along(entry, dim);
    };
    return std::none_of(entries_.begin(), entries_.end(), differs);
  };
  const auto tokens = std::find_if_not(dims.begin(), dims.end(), shares_tables);
  const auto samples = std::find_if(tokens, dims.end(), shares_tables);
  int64_t elements = input_.width;
  std::for_each(dims.begin(), samples, [&](int64_t dim) { elements *= input_.size(dim); });
  if (elements >= kLongSample) std::stable_partition(tokens, dims.end(), shares_tables);
  return dims;
}

// Merges each leading dimension into the one inside it wherever every tensor allows that.
// Gives up if too many remain.
std::optional<Shape> Layout::merge_dimensions(RowOrder order) {
  int64_t dims[kLeadingDims];   // The innermost of each run of merged dimensions.
  int64_t sizes[kLeadingDims];  // The size of the whole run.
  int count = 0;
  for (const int64_t dim : ordered_dimensions(order)) {
    const auto continues_run = [&](const Entry& entry) {
      return stride_along(entry, dim) == stride_along(entry, dims[count - 1]) * sizes[count - 1];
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
  for (const Entry& entry : entries_) {
    const View& view = entry.view;
    Operand& operand = *entry.operand = view.shared_row();
    if (count > 0) operand.stride = stride_along(entry, dims[0]);
    for (int run = 1; run < count; ++run) {
      operand.jumps[run - 1] =
          stride_along(entry, dims[run]) - stride_along(entry, dims[run - 1]) * sizes[run - 1];
    }
    if (entry.table) {
      const bool has_heads = entry.row_rank == 2 && view.sizes[view.rank - 2] > 1;
      entry.table->head_stride = has_heads ? view.strides[view.rank - 2] : 0;
      entry.table->column_stride = view.strides[view.rank - 1];
    }
  }
  return shape;
}

// In bytes, along a dimension of the input.
int64_t Layout::stride_along(const Entry& entry, int64_t dim) const {
  const int64_t own = dim - (input_.rank - 1 - entry.leading_rank());
  return own < 0 || entry.view.sizes[own] == 1 ? 0 : entry.view.stride_bytes(own);
}

void Layout::replace(Entry& entry, const Sizes& shape) {
  const View& view = entry.view;
  Tensor whole = *view.tensor;
  DenseCopy& copy = copies_.emplace_back(
      DenseCopy{torch::stable::narrow(whole, -1, view.first_column, view.width),
                view.new_tensor(shape, view.dtype), entry.written});
  if (!entry.written) torch::stable::copy_(copy.dense, copy.original);
  entry.view = View(view.name, copy.dense);
}

void Layout::copy_back() {
  for (DenseCopy& copy : copies_) {
    if (copy.written) torch::stable::copy_(copy.original, copy.dense);
  }
}

}  // namespace normkern
