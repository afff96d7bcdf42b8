#include "linear/linear.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <tuple>

#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/gating.h"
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

// The rows that the layers read, checked.
class TokenInputs {
 public:
  const View input, scale;
  const int32_t result_dtype;

  TokenInputs(const Tensor& input_tensor, const OptionalTensor& scale_tensor, int64_t dtype)
      : input("input", input_tensor),
        scale("input_scale", scale_tensor),
        result_dtype(dtype_of(dtype, scale ? aoti_torch_dtype_bfloat16() : input.dtype)) {
    if (!scale) {
      check_rows(input);
      return;
    }
    if (input.dtype != aoti_torch_dtype_float8_e4m3fn()) {
      refuse(input.name, "must have dtype torch.float8_e4m3fn");
    }
    check_device(scale, input);
    if (scale.dtype != aoti_torch_dtype_float32()) refuse(scale.name, "must have dtype float32");
    if (input.rank > 0 && !has_one_scale()) check_shape(scale, input.shape_with(1));
  }

  // Gives the product its tokens, and calls `launch(rows, stream)` unless there are none.
  template <class Launch>
  void run(Product& product, Launch launch) {
    if (input.rows() == 0) return;
    const View rows = copies_.with_even_rows(input);
    Tokens& tokens = product.tokens;
    tokens = {static_cast<TokenType>(rows.kernel_dtype()), rows.rows(), int(rows.width), rows.data,
              *DenseCopies::row_stride(rows) * rows.element_bytes};
    if (scale) {
      const View scales = has_one_scale() ? scale : copies_.with_even_rows(scale);
      tokens.type = TokenType::kFloat8;
      tokens.scale = reinterpret_cast<const float*>(scales.data);
      tokens.scale_stride = has_one_scale() ? 0 : *DenseCopies::row_stride(scales);
    }
    Layout(input).on_device([&](Stream stream) { launch(*rows.tensor, stream); });
  }

 private:
  bool has_one_scale() const { return scale.rows() * scale.width == 1; }

  DenseCopies copies_;
};

// A weight and its bias, checked.
struct LayerInputs : WeightInputs {
  const View bias;
  const TokenInputs& tokens;

  LayerInputs(const TokenInputs& tokens, const Tensor& codes, const OptionalTensor& weight_scale,
              const OptionalTensor& weight_block_scale, int64_t encoding,
              const OptionalTensor& bias_tensor)
      : WeightInputs(codes, weight_scale, weight_block_scale, encoding, tokens.input),
        bias("bias", bias_tensor),
        tokens(tokens) {
    const View& input = tokens.input;
    if (input.rank == 0 || input.width != weight.width) {
      refuse(input.name, "must have the weight's width, " + std::to_string(weight.width) +
                             ", not shape " + shape_of(input));
    }
    if (bias) {
      check_device(bias, input);
      check_dtype(bias, input, Dtypes::kAnyFloat);
      check_shape(bias, {weight.rows});
    }
  }

  Sizes result_shape() const { return tokens.input.shape_with(weight.rows); }
  Tensor allocate() const { return tokens.input.new_tensor(result_shape(), tokens.result_dtype); }

  // `out` has dense rows that are evenly spaced.
  Layer writing_to(const View& out) const {
    Results results{out.data, out.kernel_dtype(), *DenseCopies::row_stride(out)};
    if (bias) {
      results.bias = bias.data;
      results.bias_dtype = bias.kernel_dtype();
      results.bias_stride = bias.strides[0];
    }
    return {weight, results};
  }
};

// It cuts `count` into equal parts of about `most` or less.
int64_t step_for(int64_t count, int64_t most) {
  const int64_t parts = (count - 1) / std::max<int64_t>(most, 1) + 1;
  return round_up((count - 1) / parts + 1, kMatmulRowMultiple);
}

void run_matmul(const Product& product, const Tensor& rows, Stream stream) {
  const View input("input", rows);
  const Weight& weight = product.first_weight();
  const int64_t all_tokens = product.tokens.count;
  Tensor matrix = torch::stable::reshape(rows, {all_tokens, int64_t{weight.width}});
  const int64_t row_step = step_for(weight.rows, kPieceValues / weight.width);
  const int64_t token_step = step_for(all_tokens, kPieceSums / row_step);
  const Tensor piece = input.new_tensor({row_step, weight.width}, input.dtype);
  const Tensor transposed = torch::stable::transpose(piece, 0, 1);
  for (int64_t row = 0; row < weight.rows; row += row_step) {
    decode(weight, {row, row_step}, /*scales_rows=*/false, static_cast<char*>(piece.data_ptr()),
           input.kernel_dtype(), stream);
    for (int64_t token = 0; token < all_tokens; token += token_step) {
      const Range tokens{token, std::min(token_step, all_tokens - token)};
      const Tensor sums =
          wide_matmul(torch::stable::narrow(matrix, 0, token, tokens.count), transposed);
      finish(product, {static_cast<const float*>(sums.data_ptr()), row_step}, tokens,
             {row, std::min(row_step, weight.rows - row)}, stream);
    }
  }
}

void run_layer(TokenInputs& tokens, const LayerInputs& layer, const View& out) {
  if (out.width == 0) return;
  Product product;
  product.layers[0] = layer.writing_to(out);
  tokens.run(product, [&](const Tensor& rows, Stream stream) {
    if (suits_matmul(product, stream)) return run_matmul(product, rows, stream);
    multiply(product, stream);
  });
}

void run_layers(TokenInputs& tokens, Product& product) {
  const Weight& first = product.first_weight();
  for (int i = 0; i < product.count; ++i) {
    const Weight& weight = product.layers[i].weight;
    if (weight.rows == 0) refuse("weight", "must have rows");
    if (first.scheme == Scheme::kFp8Groups &&
        weight.scale_group_stride != first.scale_group_stride) {
      refuse("weight_scale", "must have the same layout in each layer");
    }
  }
  tokens.run(product, [&](const Tensor&, Stream stream) { multiply(product, stream); });
}

#define NORMKERN_LINEAR \
  Tensor input, OptionalTensor input_scale, NORMKERN_WEIGHT, OptionalTensor bias, int64_t dtype

Tensor linear_new(NORMKERN_LINEAR) {
  TokenInputs tokens(input, input_scale, dtype);
  const LayerInputs layer(tokens, codes, weight_scale, weight_block_scale, encoding, bias);
  const Tensor out = layer.allocate();
  run_layer(tokens, layer, {"out", out});
  return out;
}

void linear_out(Tensor out_tensor, NORMKERN_LINEAR) {
  TokenInputs tokens(input, input_scale, dtype);
  const LayerInputs layer(tokens, codes, weight_scale, weight_block_scale, encoding, bias);
  const View out("out", out_tensor);
  check_device(out, tokens.input);
  if (out.dtype != tokens.result_dtype) {
    refuse(out.name, "must have the input's dtype, or out_dtype if given");
  }
  check_shape(out, layer.result_shape());
  check_writes(
      {out}, {},
      {tokens.input, tokens.scale, layer.data, layer.scale, layer.block_scale, layer.bias});
  if (DenseCopies::row_stride(out)) return run_layer(tokens, layer, out);
  const Tensor dense = layer.allocate();
  run_layer(tokens, layer, {"out", dense});
  torch::stable::copy_(out_tensor, dense);
}

// One of several layers, which share an encoding.
#define NORMKERN_LAYER(Codes, name) \
  Codes name, OptionalTensor name##_scale, OptionalTensor name##_blocks, OptionalTensor name##_bias

std::tuple<Tensor, Tensor, OptionalTensor> joined_linear(Tensor input, OptionalTensor input_scale,
                                                         NORMKERN_LAYER(Tensor, first),
                                                         NORMKERN_LAYER(Tensor, second),
                                                         NORMKERN_LAYER(OptionalTensor, third),
                                                         int64_t encoding, int64_t dtype) {
  TokenInputs tokens(input, input_scale, dtype);
  std::optional<LayerInputs> layers[kMostLayers];
  layers[0].emplace(tokens, first, first_scale, first_blocks, encoding, first_bias);
  layers[1].emplace(tokens, second, second_scale, second_blocks, encoding, second_bias);
  if (third) layers[2].emplace(tokens, *third, third_scale, third_blocks, encoding, third_bias);
  Product product;
  product.count = third ? 3 : 2;
  OptionalTensor results[kMostLayers];
  for (int i = 0; i < product.count; ++i) {
    results[i] = layers[i]->allocate();
    product.layers[i] = layers[i]->writing_to({"out", results[i]});
  }
  run_layers(tokens, product);
  return {*results[0], *results[1], results[2]};
}

Tensor gated_linear(Tensor input, NORMKERN_LAYER(Tensor, gate), NORMKERN_LAYER(Tensor, up),
                    int64_t encoding, NORMKERN_GATING) {
  const OptionalTensor no_scale;
  TokenInputs tokens(input, no_scale, 0);
  const LayerInputs of_gate(tokens, gate, gate_scale, gate_blocks, encoding, gate_bias);
  const LayerInputs of_up(tokens, up, up_scale, up_blocks, encoding, up_bias);
  if (of_up.weight.rows != of_gate.weight.rows) refuse("up", "must have as many rows as the gate");
  const Tensor result = of_gate.allocate();
  const View out("out", result);
  Product product{{},
                  {of_gate.writing_to(out), of_up.writing_to(out)},
                  2,
                  /*is_gated=*/true,
                  checked_gating(activation, position, limit, alpha, up_offset)};
  run_layers(tokens, product);
  return result;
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

std::tuple<Tensor, Tensor> search_scales(Tensor input, Tensor global_scale) {
  constexpr int kBlock = 16;
  const OptionalTensor no_scale;
  TokenInputs rows(input, no_scale, 0);
  const View &weight = rows.input, scale("scale", global_scale);
  if (weight.width % kBlock != 0) refuse(weight.name, "must have whole blocks of 16");
  check_floats(scale, weight, 1);
  const Tensor codes =
      weight.new_tensor(weight.shape_with(weight.width / 2), aoti_torch_dtype_uint8());
  const Tensor block_scales =
      weight.new_tensor(weight.shape_with(weight.width / kBlock), aoti_torch_dtype_uint8());
  Product product;
  rows.run(product, [&](const Tensor&, Stream stream) {
    search_nvfp4(product.tokens, reinterpret_cast<const float*>(scale.data),
                 static_cast<char*>(codes.data_ptr()), static_cast<char*>(block_scales.data_ptr()),
                 stream);
  });
  return {codes, block_scales};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  implement<&linear_new>(library, "quantized_linear");
  implement<&linear_out>(library, "quantized_linear_out");
  implement<&joined_linear>(library, "joined_linear");
  implement<&gated_linear>(library, "gated_linear");
  implement<&search_scales>(library, "search_nvfp4");
  implement<&decode_weight>(library, "decode_weight");
}

}  // namespace normkern
