#include "torch-ext/binding/checks.h"

#include <stdexcept>

#include "common/engine/plan.h"

namespace normkern {
namespace {

bool is_fp32(const View& view) { return view.dtype == aoti_torch_dtype_float32(); }

bool is_float(const View& view) {
  return view.dtype == aoti_torch_dtype_bfloat16() || view.dtype == aoti_torch_dtype_float16() ||
         is_fp32(view);
}

void check_buffer(const View& view, const View& input, int64_t count) {
  check_device(view, input);
  if (view.tensor->numel() != count || !view.tensor->is_contiguous()) {
    refuse(view.name, "must be contiguous, with " + std::to_string(count) + " elements");
  }
}

}  // namespace

void refuse(const char* name, const std::string& problem) {
  throw std::invalid_argument(name + (" " + problem));
}

std::string shape_of(const View& view) {
  std::string text = "[";
  for (int64_t dim = 0; dim < view.rank; ++dim) {
    text += (dim == 0 ? "" : ", ") + std::to_string(view.size(dim));
  }
  return text + "]";
}

void check_dtype(const View& view, const View& input, Dtypes allowed) {
  if (allowed == Dtypes::kAnyFloat || (allowed == Dtypes::kParameter && is_fp32(input))) {
    if (!is_float(view)) refuse(view.name, "must have dtype float16, bfloat16 or float32");
  } else if (view.dtype != input.dtype) {
    if (allowed == Dtypes::kSame) refuse(view.name, "must have the input's dtype");
    if (!is_fp32(view)) refuse(view.name, "must have the input's dtype or float32");
  }
}

void check_rows(const View& input) {
  check_dtype(input, input, Dtypes::kAnyFloat);
  if (input.rank == 0 || input.width < 1 || input.width > kMaxWidth) {
    refuse(input.name, "must have a width from 1 to " + std::to_string(kMaxWidth) + ", not shape " +
                           shape_of(input));
  }
}

// torch comes here if any argument is on a GPU, so this also catches an input that is not.
void check_device(const View& view, const View& input) {
  if (view && (view.tensor->is_cuda() != input.tensor->is_cuda() ||
               view.tensor->get_device_index() != input.tensor->get_device_index())) {
    refuse(view.name, "must be on the input's device");
  }
}

void check_like(const View& view, const View& input, Dtypes allowed) {
  if (!view) return;
  check_device(view, input);
  check_dtype(view, input, allowed);
  bool same = view.rank == input.rank;
  for (int64_t dim = 0; same && dim < view.rank; ++dim) same = view.size(dim) == input.size(dim);
  if (!same) refuse(view.name, "must have shape " + shape_of(input) + ", not " + shape_of(view));
}

bool broadcasts_over_rows(const View& view, const View& input, int row_rank) {
  const int64_t leading = view.rank - row_rank, missing = input.rank - 1 - leading;
  bool fits = leading >= 0 && missing >= 0;
  for (int64_t dim = 0; fits && dim < leading; ++dim) {
    fits = view.sizes[dim] == 1 || view.sizes[dim] == input.sizes[dim + missing];
  }
  return fits;
}

void check_parameter(const View& view, const View& input) {
  if (!view) return;
  check_device(view, input);
  check_dtype(view, input, Dtypes::kParameter);
  if (!broadcasts_over_rows(view, input) || view.width != input.width) {
    refuse(view.name, "must have the input's width and broadcast to its shape " + shape_of(input) +
                          ", not shape " + shape_of(view));
  }
}

void check_bytes(const View& view, const View& input, int64_t count) {
  if (!view) return;
  if (view.element_bytes != 1) refuse(view.name, "must have a dtype of one byte");
  check_buffer(view, input, count);
}

void check_floats(const View& view, const View& input, int64_t count) {
  if (!view) return;
  if (!is_fp32(view)) refuse(view.name, "must have dtype float32");
  check_buffer(view, input, count);
}

}  // namespace normkern
