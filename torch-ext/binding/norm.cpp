#include "torch-ext/binding/norm.h"

#include <torch/csrc/stable/ops.h>

#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/planes.h"

namespace normkern {
namespace {

// The bits of `flags`, as in normkern/ops/norm/options.py.
enum Flag : int64_t { kStepwise = 1, kSigmoidGate = 2, kGateFirst = 4, kKeepsLayout = 8 };
constexpr int kDtypeShift = 4;

// The bits of `wanted`, as in normkern/ops/norm/gradients.py.
enum Wanted : int64_t { kRows = 1, kWeight = 2, kBias = 4, kGate = 8, kRowsAsGrad = 16 };

int32_t out_dtype_of(int64_t flags, const View& input) {
  const int32_t dtypes[] = {input.dtype, aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                            aoti_torch_dtype_float32()};
  return dtypes[flags >> kDtypeShift & 3];
}

template <class Launcher>
Launcher with_gate(const View& gate, Launcher gated, Launcher plain) {
  if (gate && !gated) refuse(gate.name, "applies to an RMSNorm only");
  return gate ? gated : plain;
}

}  // namespace

NormInputs::NormInputs(const Tensor& input_tensor, const OptionalTensor& weight_tensor,
                       const OptionalTensor& bias_tensor, const OptionalTensor& residual_tensor,
                       const OptionalTensor& scale_tensor, const OptionalTensor& gate_tensor,
                       NORMKERN_NORM_OPTIONS)
    : input("input", input_tensor),
      weight("weight", weight_tensor),
      bias("bias", bias_tensor),
      residual("residual", residual_tensor),
      input_scale("input_scale", scale_tensor),
      gate("gate", gate_tensor),
      keeps_layout(flags & kKeepsLayout),
      out_dtype(out_dtype_of(flags, input)) {
  check_rows(input);
  check_parameter(weight, input);
  check_parameter(bias, input);
  check_like(residual, input, Dtypes::kSameOrFp32);
  check_parameter(input_scale, input);
  check_like(gate, input, Dtypes::kParameter);
  if (!(eps >= 0)) refuse("eps", "must not be negative");

  options.eps = eps;
  if (weight) options.weight_offset = weight_offset;
  options.has_offset = options.weight_offset != 0;
  options.stepwise = flags & kStepwise;
  options.sigmoid_gate = flags & kSigmoidGate;
  options.gate_first = flags & kGateFirst;
}

Tensor NormInputs::norm(const NormLaunchers& launchers) const {
  const Tensor out = input.new_like(out_dtype, keeps_layout);
  const View to("out", out);
  if (run_on_columns(launchers.columns, to)) return out;
  run(with_gate(gate, launchers.gated, launchers.forward), to, View("residual"));
  return out;
}

std::tuple<Tensor, Tensor> NormInputs::add_norm(NormLauncher launch) const {
  const Tensor out = input.new_like(out_dtype, keeps_layout);
  const Tensor summed = residual.new_like(residual.dtype, keeps_layout);
  run(launch, {"out", out}, {"residual", summed});
  return {out, summed};
}

void NormInputs::write(const NormLaunchers& launchers, const View& out, const View& summed) const {
  check_like(out, input, Dtypes::kAnyFloat);
  if (out.dtype != out_dtype)
    refuse(out.name, "must have the input's dtype, or out_dtype if given");
  check_sum(summed);
  check_writes({out, summed}, {input, residual}, {weight, bias, input_scale});
  if (!run_on_columns(launchers.columns, out)) run(launchers.forward, out, summed);
}

NormGradients NormInputs::backward(const NormLaunchers& launchers, const View& grad,
                                   const View& grad_summed, int64_t wanted) const {
  check_like(grad, input, Dtypes::kAnyFloat);
  check_like(grad_summed, input, Dtypes::kSame);
  NormGradients found{input.new_like_if(wanted & kRows), weight.new_like_if(wanted & kWeight),
                      bias.new_like_if(wanted & kBias), gate.new_like_if(wanted & kGate),
                      grad.new_like_if(wanted & kRowsAsGrad)};
  auto& [of_rows, of_weight, of_bias, of_gate, of_rows_as_grad] = found;
  for (OptionalTensor* sums : {&of_weight, &of_bias}) {
    if (*sums && input.rows() == 0) torch::stable::zero_(**sums);
  }

  NormBackwardArgs args{options};
  Layout layout(input);
  layout.read(input, args.rows);
  layout.read(weight, args.weight);
  layout.read(bias, args.bias);
  layout.read(gate, args.gate);
  layout.read(grad, args.grad);
  layout.read(grad_summed, args.grad_summed);
  layout.write({"grad_rows", of_rows}, args.grad_rows);
  layout.write({"grad_copy", of_rows_as_grad}, args.grad_copy);
  layout.write({"grad_gate", of_gate}, args.grad_gate);
  layout.write({"grad_weight", of_weight}, args.grad_weight);
  layout.write({"grad_bias", of_bias}, args.grad_bias);
  const auto launch = with_gate(gate, launchers.gated_backward, launchers.backward);
  layout.run([&](const Shape& shape, Stream stream) { launch(args, shape, stream); });
  return found;
}

QuantizedNorm NormInputs::quantize(NormLauncher launch, const Format& format, bool has_rms,
                                   bool keep_normed) const {
  const auto [data, scale, block_scale] = format.allocate(input);
  const OptionalTensor summed = residual.new_like_if(true), normed = input.new_like_if(keep_normed);
  OptionalTensor rms;
  if (has_rms) rms = input.new_tensor(input.shape_with(1), aoti_torch_dtype_float32());
  run(launch, {"out.normed", normed}, {"out.residual", summed},
      {{}, format.encoding_for(input, {data, scale, block_scale})},
      rms ? static_cast<float*>(rms->data_ptr()) : nullptr);
  return {data, scale, block_scale, rms, summed, normed};
}

void NormInputs::write(NormLauncher launch, const Format& format, const QuantizedBuffers& out,
                       const View& rms, const View& summed, const View& normed) const {
  format.check(input, out);
  check_floats(rms, input, input.rows());
  check_like(normed, input, Dtypes::kSame);
  check_sum(summed);
  check_writes({out.data, out.scale, out.block_scale, rms, summed, normed}, {residual},
               {input, weight, bias, format.given_scale});
  run(launch, normed, summed, {{}, format.encoding_for(input, out)},
      reinterpret_cast<float*>(rms.data));
}

void NormInputs::check_fused() const {
  if (out_dtype != input.dtype) refuse("out_dtype", "must be the input's dtype in a fused norm");
}

void NormInputs::bind(Layout& layout, NormArgs& args) const {
  args.options = options;
  layout.read(input, args.input);
  layout.read(weight, args.weight);
  layout.read(bias, args.bias);
  layout.read(residual, args.residual);
  layout.read(input_scale, args.input_scale);
  layout.read(gate, args.gate);
}

std::optional<Columns> NormInputs::as_columns(const View& out) const {
  const int64_t last = input.rank - 1;
  if (input.strides[last] == 1 || input.width == 1 || input.width > kMaxColumnChannels) return {};
  const auto is_one_row = [](const View& view) {
    return !view || (view.rows() == 1 && view.strides[view.rank - 1] == 1);
  };
  if (residual || gate || out.dtype != input.dtype || input.rows() == 0) return {};
  if (!is_one_row(weight) || !is_one_row(bias)) return {};
  Columns columns;
  const auto shape = find_planes({{input, columns.input}, {out, columns.out}}, last, false);
  if (!shape || !columns.input.has_dense_pixels()) return {};
  if (!columns.out.has_dense_pixels() && columns.out.channel_stride != 1) return {};
  columns.shape = *shape;
  return columns;
}

void NormInputs::check_sum(const View& summed) const {
  if (!summed != !residual) refuse("residual", "and its sum must be given together");
  check_like(summed, residual, Dtypes::kSame);
}

void NormInputs::run(NormLauncher launch, const View& out, const View& summed, Destination to,
                     float* rms) const {
  NormArgs args;
  args.rms = rms;
  Layout layout(input, keeps_layout && !to.encoding ? RowOrder::kMemory : RowOrder::kLogical);
  bind(layout, args);
  layout.write(out, to.plain);
  layout.write(summed, args.summed);
  layout.run([&](const Shape& shape, Stream stream) { launch(args, to, shape, stream); });
}

}  // namespace normkern
