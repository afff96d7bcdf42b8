// PyTorch's product of FP8 rows and an FP8 weight, each with a scale for every row.
//
// `with_row_scales` in normkern/quantization/products.py makes the same call from Python, where
// each step around it costs about as much host time as a launch.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "quantize/overflow.h"
#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/layout.h"
#include "torch-ext/binding/weight.h"

namespace normkern {

// A tensor on the same memory. Unlike a view, it takes no trip through the dispatcher.
inline Tensor restrided(const Tensor& tensor, const Sizes& shape, const Sizes& strides) {
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(
      tensor.get(), shape.size(), shape.data(), strides.data(), /*offset_increment=*/0, &handle));
  return Tensor(handle);
}

// Of a contiguous tensor.
inline Tensor reshaped(const Tensor& tensor, const Sizes& shape) {
  Sizes strides(shape.size(), 1);
  for (size_t dim = shape.size() - 1; dim > 0; --dim) strides[dim - 1] = strides[dim] * shape[dim];
  return restrided(tensor, shape, strides);
}

inline Tensor transposed(const View& matrix) {
  return restrided(*matrix.tensor, {matrix.sizes[1], matrix.sizes[0]},
                   {matrix.strides[1], matrix.strides[0]});
}

// The stack owns a new handle to each tensor, which the call takes over.
inline Tensor scaled_mm(const Tensor& a, const Tensor& b, const Tensor& a_scale,
                        const Tensor& b_scale, const OptionalTensor& bias, bool is_fp16) {
  using torch::headeronly::ScalarType;
  using torch::stable::detail::from;
  const std::optional<ScalarType> out_dtype = is_fp16 ? ScalarType::Half : ScalarType::BFloat16;
  StableIValue stack[] = {from(a),         from(b),
                          from(a_scale),   from(b_scale),
                          from(bias),      from(/*scale_result=*/std::nullopt),
                          from(out_dtype), from(/*use_fast_accum=*/true)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::_scaled_mm", "", stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

// The bias in the result's dtype. An fp16 result always needs one: `with_row_scales` says why.
inline OptionalTensor bias_for(int32_t dtype, const View& bias, const View& weight) {
  if (bias && bias.dtype == dtype) return *bias.tensor;
  if (!bias && dtype != aoti_torch_dtype_float16()) return std::nullopt;
  Tensor converted = weight.new_tensor({weight.rows()}, dtype);
  return bias ? torch::stable::copy_(converted, *bias.tensor) : torch::stable::zero_(converted);
}

// PyTorch's own errors lose their text on the way through the stable ABI, so this comes first.
inline void check_row_scaled(const View& codes, const View& scale, const View& input) {
  check_device(codes, input);
  check_device(scale, input);
  if (codes.dtype != aoti_torch_dtype_float8_e4m3fn()) {
    refuse(codes.name, "must have dtype torch.float8_e4m3fn");
  }
  if (codes.rank == 0 || codes.width == 0) refuse(codes.name, "must have columns");
  if (scale.dtype != aoti_torch_dtype_float32()) refuse(scale.name, "must have dtype float32");
  check_shape(scale, codes.shape_with(1));
}

inline Tensor scaled_product(Tensor input_tensor, Tensor input_scale_tensor, Tensor weight_tensor,
                             Tensor weight_scale_tensor, OptionalTensor bias_tensor, bool is_fp16) {
  const View input("input", input_tensor), input_scale("input_scale", input_scale_tensor);
  const View weight("weight", weight_tensor), weight_scale("weight_scale", weight_scale_tensor);
  const View bias("bias", bias_tensor);
  check_row_scaled(input, input_scale, input);
  check_row_scaled(weight, weight_scale, input);
  const int64_t tokens = input.rows(), columns = weight.rows();
  if (weight.rank != 2 || columns % 16 != 0 || weight.width % 16 != 0) {
    refuse(weight.name, "must have two sizes that are multiples of 16, not " + shape_of(weight));
  }
  if (input.width != weight.width) {
    refuse(input.name, "must have the weight's width, " + std::to_string(weight.width) +
                           ", not shape " + shape_of(input));
  }
  if (bias) {
    check_device(bias, input);
    check_dtype(bias, input, Dtypes::kAnyFloat);
    check_shape(bias, {columns});
  }
  const int32_t dtype = is_fp16 ? aoti_torch_dtype_float16() : aoti_torch_dtype_bfloat16();
  if (tokens == 0 || columns == 0) return input.new_tensor(input.shape_with(columns), dtype);

  DenseCopies copies;
  const auto dense = [&](const View& view) {
    return view.tensor->is_contiguous() ? view : copies.of(view);
  };
  const auto* scales = reinterpret_cast<const float*>(dense(input_scale).data);
  const Tensor shown = input.new_tensor({tokens, 1}, input_scale.dtype);
  Layout(input).on_device([&](Stream stream) {
    show_overflow(scales, static_cast<float*>(shown.data_ptr()), tokens, stream);
  });
  const Tensor product =
      scaled_mm(reshaped(*dense(input).tensor, {tokens, input.width}), transposed(dense(weight)),
                shown, transposed(dense(weight_scale)), bias_for(dtype, bias, weight), is_fp16);
  return reshaped(product, input.shape_with(columns));
}

}  // namespace normkern
