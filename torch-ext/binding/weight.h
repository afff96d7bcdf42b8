// A quantised weight as an operator's arguments, checked and turned into a `Weight`.
//
// It is all inline, since a source file here would be compiled for every family's first call.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <list>

#include "common/engine/plan.h"
#include "linear/linear.h"
#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/quantized.h"

namespace normkern {

// As normkern/ops/linear/weights.py packs it.
#define NORMKERN_WEIGHT \
  Tensor codes, OptionalTensor weight_scale, OptionalTensor weight_block_scale, int64_t encoding

// Keeps the contiguous copies of tensors whose layouts the kernels cannot address.
class DenseCopies {
 public:
  View of(const View& view);

  // The view itself, if it has dense rows that are evenly spaced.
  View with_even_rows(const View& view) { return row_stride(view) ? view : of(view); }

  // In elements, if there is one.
  static std::optional<int64_t> row_stride(const View& view);

 private:
  std::list<Tensor> copies_;  // A list, because views point into it.
};

// A matrix, or with a `rank` of 3 a stack of them. `weight` is then the first.
struct WeightInputs {
  View data, scale, block_scale;
  Weight weight;
  int64_t matrix_stride = 0, scale_matrix_stride = 0;

  WeightInputs(const View& data, const View& scale, const View& block_scale, int64_t encoding,
               const View& beside, int rank);
  WeightInputs(const Tensor& codes, const OptionalTensor& weight_scale,
               const OptionalTensor& weight_block_scale, int64_t encoding, const View& beside)
      : WeightInputs({"weight", codes}, {"weight_scale", weight_scale},
                     {"weight_block_scale", weight_block_scale}, encoding, beside, 2) {}

 private:
  void bind_scale();
  void bind_block_scale();

  DenseCopies copies_;
};

inline void check_given(const View& view, bool needed) {
  if (static_cast<bool>(view) == needed) return;
  refuse(view.name, std::string("must be ") + (needed ? "a tensor" : "None") + " in this format");
}

inline View DenseCopies::of(const View& view) {
  Tensor& copy = copies_.emplace_back(view.new_like());
  torch::stable::copy_(copy, *view.tensor);
  return View(view.name, copy);
}

inline std::optional<int64_t> DenseCopies::row_stride(const View& view) {
  if (view.width > 1 && view.strides[view.rank - 1] != 1) return std::nullopt;
  std::optional<int64_t> stride;
  int64_t rows_inside = 1;
  for (int64_t dim = view.rank - 2; dim >= 0; rows_inside *= view.sizes[dim--]) {
    if (view.sizes[dim] == 1) continue;
    if (stride && view.strides[dim] != *stride * rows_inside) return std::nullopt;
    stride = stride.value_or(view.strides[dim]);
  }
  return stride.value_or(view.width);
}

inline std::string text_of(const Sizes& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline void check_shape(const View& view, const Sizes& shape) {
  if (std::equal(shape.begin(), shape.end(), view.sizes, view.sizes + view.rank)) return;
  refuse(view.name, "must have shape " + text_of(shape) + ", not " + shape_of(view));
}

inline WeightInputs::WeightInputs(const View& data, const View& scale, const View& block_scale,
                                  int64_t encoding, const View& beside, int rank)
    : data(data), scale(scale), block_scale(block_scale) {
  const Encoding options = Format::unpack(encoding);
  weight.scheme = options.scheme;
  weight.swizzled = options.swizzled;
  weight.group_shift = __builtin_ctz(options.group_width);

  for (const View* view : {&data, &scale, &block_scale}) check_device(*view, beside);
  if (weight.four_bits() && data.dtype != aoti_torch_dtype_uint8()) {
    refuse(data.name, "must have dtype torch.uint8");
  } else if (!weight.four_bits() && data.dtype != aoti_torch_dtype_float8_e4m3fn()) {
    refuse(data.name, "must have dtype torch.float8_e4m3fn");
  }
  const int64_t width = data.width * (weight.four_bits() ? 2 : 1);
  if (data.rank != rank || width == 0 || width > kMaxWidth) {
    refuse(data.name, "must be a matrix, not have shape " + shape_of(data));
  }
  if (width % (1 << weight.group_shift) != 0) {
    refuse(data.name, "must have whole blocks, not a width of " + std::to_string(width));
  }
  weight.rows = data.sizes[rank - 2];
  weight.width = width;
  bind_scale();
  bind_block_scale();
  const View rows = data.width == 1 || data.strides[rank - 1] == 1 ? data : copies_.of(data);
  weight.data = rows.data;
  weight.stride = weight.rows > 1 ? rows.strides[rank - 2] : rows.width;
  if (rank == 3 && rows.sizes[0] > 1) matrix_stride = rows.strides[0];
}

inline void WeightInputs::bind_scale() {
  check_given(scale, weight.scheme <= Scheme::kNvfp4);
  if (!scale) return;
  if (scale.dtype != aoti_torch_dtype_float32()) refuse(scale.name, "must have dtype float32");
  weight.scale = reinterpret_cast<const float*>(scale.data);
  const bool has_groups = weight.scheme == Scheme::kFp8Groups;
  if (!has_groups && scale.rows() * scale.width == 1) return;
  Sizes shape = data.shape_with(has_groups ? weight.width >> weight.group_shift : 1);
  const bool is_for_matrices = data.rank == 3 && scale.rank == 3 && scale.sizes[1] == 1;
  if (is_for_matrices) shape[1] = 1;
  check_shape(scale, shape);
  if (data.rank == 3) scale_matrix_stride = scale.strides[0];
  weight.scale_row_stride = is_for_matrices ? 0 : scale.strides[data.rank - 2];
  weight.scale_group_stride = scale.width > 1 ? scale.strides[data.rank - 1] : 0;
}

inline void WeightInputs::bind_block_scale() {
  check_given(block_scale, weight.scheme >= Scheme::kNvfp4);
  if (!block_scale) return;
  // The stable ABI cannot name e8m0, so any other byte but NVFP4's passes for it.
  const bool is_nvfp4 = weight.scheme == Scheme::kNvfp4;
  const bool agrees = (block_scale.dtype == aoti_torch_dtype_float8_e4m3fn()) == is_nvfp4;
  if (block_scale.dtype != aoti_torch_dtype_uint8() &&
      !(agrees && block_scale.element_bytes == 1)) {
    refuse(block_scale.name, is_nvfp4 ? "must have dtype torch.float8_e4m3fn"
                                      : "must have dtype torch.float8_e8m0fnu");
  }
  const int64_t blocks = weight.width >> weight.group_shift;
  check_shape(block_scale, weight.swizzled ? Sizes{round_up(data.rows(), kTileRows),
                                                   round_up(blocks, kTileScales)}
                                           : data.shape_with(blocks));
  const bool is_addressable = weight.swizzled ? block_scale.tensor->is_contiguous()
                                              : !!DenseCopies::row_stride(block_scale);
  const View rows = is_addressable ? block_scale : copies_.of(block_scale);
  weight.block_scale = rows.data;
  weight.block_row_stride = *DenseCopies::row_stride(rows);
}

}  // namespace normkern
