#include "linear/linear.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/layout.h"
#include "torch-ext/binding/operator.h"
#include "torch-ext/binding/weight.h"

namespace normkern {
namespace {

constexpr int64_t kPieceSums = int64_t{1} << 25;  // The most fp32 sums that are held at once.
constexpr int kMatmulRowMultiple = 8;             // cuBLAS is far slower without.

// As DTYPES in normkern/ops/linear/weights.py.
int32_t dtype_of(int64_t code, int32_t usual) {
  const int32_t dtypes[] = {usual, aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                            aoti_torch_dtype_float32()};
  return dtypes[code & 3];
}

// `a @ b` in fp32.
Tensor wide_matmul(const Tensor& a, const Tensor& b) {
  using torch::stable::detail::from;
  StableIValue stack[] = {from(a), from(b), from(torch::headeronly::ScalarType::Float)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::mm", "dtype", stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

class LinearInputs {
 public:
  LinearInputs(const Tensor& input_tensor, const OptionalTensor& scale_tensor, const Tensor& codes,
               const OptionalTensor& weight_scale, const OptionalTensor& weight_block_scale,
               int64_t encoding, const OptionalTensor& bias_tensor, int64_t dtype)
      : input_("input", input_tensor),
        input_scale_("input_scale", scale_tensor),
        bias_("bias", bias_tensor),
        of_weight_(codes, weight_scale, weight_block_scale, encoding, input_),
        dtype_(dtype_of(dtype, input_scale_ ? aoti_torch_dtype_bfloat16() : input_.dtype)) {
    const Weight& weight = of_weight_.weight;
    if (!input_scale_) {
      check_rows(input_);
    } else {
      check_codes();
    }
    if (input_.rank == 0 || input_.width != weight.width) {
      refuse(input_.name, "must have the weight's width, " + std::to_string(weight.width) +
                              ", not shape " + shape_of(input_));
    }
    if (bias_) {
      check_device(bias_, input_);
      check_dtype(bias_, input_, Dtypes::kAnyFloat);
      check_shape(bias_, {weight.rows});
    }
  }

  Tensor allocate() const { return input_.new_tensor(result_shape(), dtype_); }

  void check_out(const View& out) const {
    check_device(out, input_);
    if (out.dtype != dtype_) refuse(out.name, "must have the input's dtype, or out_dtype if given");
    check_shape(out, result_shape());
    check_writes(
        {out}, {},
        {input_, input_scale_, of_weight_.data, of_weight_.scale, of_weight_.block_scale, bias_});
  }

  // `out` has dense rows that are evenly spaced.
  void run(const View& out) {
    if (out.rows() == 0 || out.width == 0) return;
    const View rows = copies_.with_even_rows(input_);
    const Product product{of_weight_.weight, tokens_of(rows), results_of(out)};
    Layout(input_).on_device([&](Stream stream) {
      if (suits_matmul(product, stream)) return run_matmul(product, *rows.tensor, stream);
      multiply(product, stream);
    });
  }

 private:
  Sizes result_shape() const { return input_.shape_with(of_weight_.weight.rows); }

  bool has_one_scale() const { return input_scale_.rows() * input_scale_.width == 1; }

  void check_codes() const {
    if (input_.dtype != aoti_torch_dtype_float8_e4m3fn()) {
      refuse(input_.name, "must have dtype torch.float8_e4m3fn");
    }
    check_device(input_scale_, input_);
    if (input_scale_.dtype != aoti_torch_dtype_float32()) {
      refuse(input_scale_.name, "must have dtype float32");
    }
    if (input_.rank > 0 && !has_one_scale()) check_shape(input_scale_, input_.shape_with(1));
  }

  Tokens tokens_of(const View& rows) {
    Tokens tokens{static_cast<TokenType>(rows.kernel_dtype()), rows.rows(), rows.data,
                  *DenseCopies::row_stride(rows) * rows.element_bytes};
    if (input_scale_) {
      const View scales = has_one_scale() ? input_scale_ : copies_.with_even_rows(input_scale_);
      tokens.type = TokenType::kFloat8;
      tokens.scale = reinterpret_cast<const float*>(scales.data);
      tokens.scale_stride = has_one_scale() ? 0 : *DenseCopies::row_stride(scales);
    }
    return tokens;
  }

  Results results_of(const View& out) const {
    Results results{out.data, out.kernel_dtype(), *DenseCopies::row_stride(out)};
    if (bias_) {
      results.bias = bias_.data;
      results.bias_dtype = bias_.kernel_dtype();
      results.bias_stride = bias_.strides[0];
    }
    return results;
  }

  void run_matmul(const Product& product, const Tensor& rows, Stream stream) const {
    const Weight& weight = product.weight;
    const int64_t all_tokens = product.tokens.count;
    Tensor matrix = torch::stable::reshape(rows, {all_tokens, int64_t{weight.width}});
    const int64_t row_step = step_for(weight.rows, kPieceValues / weight.width);
    const int64_t token_step = step_for(all_tokens, kPieceSums / row_step);
    const Tensor piece = input_.new_tensor({row_step, weight.width}, input_.dtype);
    const Tensor transposed = torch::stable::transpose(piece, 0, 1);
    for (int64_t row = 0; row < weight.rows; row += row_step) {
      decode(weight, {row, row_step}, /*scales_rows=*/false, static_cast<char*>(piece.data_ptr()),
             input_.kernel_dtype(), stream);
      for (int64_t token = 0; token < all_tokens; token += token_step) {
        const Range tokens{token, std::min(token_step, all_tokens - token)};
        const Tensor sums =
            wide_matmul(torch::stable::narrow(matrix, 0, token, tokens.count), transposed);
        finish(product, static_cast<const float*>(sums.data_ptr()), row_step, tokens,
               {row, std::min(row_step, weight.rows - row)}, stream);
      }
    }
  }

  // It cuts `count` into equal parts of about `most` or less.
  static int64_t step_for(int64_t count, int64_t most) {
    const int64_t parts = (count - 1) / std::max<int64_t>(most, 1) + 1;
    return round_up((count - 1) / parts + 1, kMatmulRowMultiple);
  }

  const View input_, input_scale_, bias_;
  const WeightInputs of_weight_;
  const int32_t dtype_;
  DenseCopies copies_;
};

#define NORMKERN_LINEAR \
  Tensor input, OptionalTensor input_scale, NORMKERN_WEIGHT, OptionalTensor bias, int64_t dtype

Tensor linear_new(NORMKERN_LINEAR) {
  LinearInputs inputs(input, input_scale, codes, weight_scale, weight_block_scale, encoding, bias,
                      dtype);
  const Tensor out = inputs.allocate();
  inputs.run(View("out", out));
  return out;
}

void linear_out(Tensor out_tensor, NORMKERN_LINEAR) {
  LinearInputs inputs(input, input_scale, codes, weight_scale, weight_block_scale, encoding, bias,
                      dtype);
  const View out("out", out_tensor);
  inputs.check_out(out);
  if (DenseCopies::row_stride(out)) return inputs.run(out);
  const Tensor dense = inputs.allocate();
  inputs.run(View("out", dense));
  torch::stable::copy_(out_tensor, dense);
}

Tensor decode_weight(NORMKERN_WEIGHT, int64_t first, int64_t count, int64_t dtype) {
  const View data("weight", codes);
  const WeightInputs inputs(codes, weight_scale, weight_block_scale, encoding, data);
  const Weight& weight = inputs.weight;
  if (first < 0 || count < 0 || first + count > weight.rows) {
    refuse("count", "must leave the rows inside the weight's " + std::to_string(weight.rows));
  }
  const Tensor result =
      data.new_tensor({count, weight.width}, dtype_of(dtype, aoti_torch_dtype_float32()));
  const View to("out", result);
  if (count == 0) return result;
  Layout(data).on_device([&](Stream stream) {
    decode(weight, {first, count}, /*scales_rows=*/true, to.data, to.kernel_dtype(), stream);
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  implement<&linear_new>(library, "quantized_linear");
  implement<&linear_out>(library, "quantized_linear_out");
  implement<&decode_weight>(library, "decode_weight");
}

}  // namespace normkern
