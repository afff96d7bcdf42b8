#include <torch/csrc/stable/ops.h>

#include "layernorm/layernorm.h"
#include "rmsnorm/rmsnorm.h"
#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/layout.h"
#include "torch-ext/binding/ops.h"
#include "torch-ext/binding/quantized.h"

namespace normkern {
namespace {

// The bits of `flags`, as in _options.py.
enum Flag : int64_t { kCentered = 1, kStepwise = 2, kSigmoidGate = 4, kGateFirst = 8 };

// The inputs that the forward and backward operators share, checked.
struct NormInputs {
  View input, weight, bias, residual, input_scale, gate;
  NormOptions options;
  bool centered;

  NormInputs(const Tensor& input_tensor, const OptionalTensor& weight_tensor,
             const OptionalTensor& bias_tensor, const OptionalTensor& residual_tensor,
             const OptionalTensor& scale_tensor, const OptionalTensor& gate_tensor, double eps,
             double weight_offset, int64_t flags)
      : input("input", input_tensor),
        weight("weight", weight_tensor),
        bias("bias", bias_tensor),
        residual("residual", residual_tensor),
        input_scale("input_scale", scale_tensor),
        gate("gate", gate_tensor),
        centered(flags & kCentered) {
    check_rows(input);
    check_parameter(weight, input);
    check_parameter(bias, input);
    check_like(residual, input, Dtypes::kSameOrFp32);
    check_parameter(input_scale, input);
    check_like(gate, input, Dtypes::kParameter);
    if (!(eps >= 0)) refuse("eps", "must not be negative");
    if (gate && (centered || residual)) refuse("gate", "applies to a plain RMSNorm only");

    options.eps = eps;
    if (weight) options.weight_offset = weight_offset;
    options.has_offset = options.weight_offset != 0;
    options.stepwise = flags & kStepwise;
    options.sigmoid_gate = flags & kSigmoidGate;
    options.gate_first = flags & kGateFirst;
  }

  void check_sum(const View& summed) const {
    if (!summed != !residual) refuse("residual", "and its sum must be given together");
    check_like(summed, residual, Dtypes::kSame);
  }

  void run(const View& out, const View& summed, Destination to = {}, float* rms = nullptr) const {
    NormArgs args{options};
    args.rms = rms;
    Layout layout(input);
    layout.read(input, args.input);
    layout.read(weight, args.weight);
    layout.read(bias, args.bias);
    layout.read(residual, args.residual);
    layout.read(input_scale, args.input_scale);
    layout.read(gate, args.gate);
    layout.write(out, to.plain);
    layout.write(summed, args.summed);

    const auto plain = gate ? gated_rmsnorm : centered ? layernorm : rmsnorm;
    const auto launch = !to.encoding ? plain : centered ? layernorm_quant : rmsnorm_quant;
    layout.run([&](const Shape& shape, Stream stream) { launch(args, to, shape, stream); });
  }
};

}  // namespace

Tensor ops::norm(Tensor input, OptionalTensor weight, OptionalTensor bias, double eps,
                 double weight_offset, int64_t flags) {
  const NormInputs in(input, weight, bias, {}, {}, {}, eps, weight_offset, flags);
  const Tensor out = in.input.new_like();
  in.run(View("out", out), View("residual", std::nullopt));
  return out;
}

std::tuple<Tensor, Tensor> ops::add_norm(Tensor input, OptionalTensor weight, OptionalTensor bias,
                                         Tensor residual, double eps, double weight_offset,
                                         int64_t flags) {
  const OptionalTensor addend(std::move(residual));
  const NormInputs in(input, weight, bias, addend, {}, {}, eps, weight_offset, flags);
  const Tensor out = in.input.new_like(), summed = in.residual.new_like();
  in.run(View("out", out), View("residual", summed));
  return {out, summed};
}

void ops::norm_out(Tensor out_tensor, OptionalTensor summed_tensor, Tensor input,
                   OptionalTensor weight, OptionalTensor bias, OptionalTensor residual,
                   OptionalTensor input_scale, OptionalTensor gate, double eps,
                   double weight_offset, int64_t flags) {
  const NormInputs in(input, weight, bias, residual, input_scale, gate, eps, weight_offset, flags);
  const View out("out", out_tensor), summed("residual", summed_tensor);
  check_like(out, in.input, Dtypes::kAnyFloat);
  in.check_sum(summed);
  check_writes({out, summed}, {in.input, in.residual, in.gate},
               {in.weight, in.bias, in.input_scale});
  in.run(out, summed);
}

void ops::norm_quant(NORMKERN_BUFFERS, OptionalTensor rms_tensor, OptionalTensor normed_tensor,
                     OptionalTensor summed_tensor, Tensor input, OptionalTensor weight,
                     OptionalTensor bias, OptionalTensor residual, double eps, double weight_offset,
                     int64_t flags, NORMKERN_ENCODING) {
  const NormInputs in(input, weight, bias, residual, {}, {}, eps, weight_offset, flags);
  const QuantizedBuffers out(data, scale, block_scale, given_scale);
  const View rms("out.rms", rms_tensor), normed("out.normed", normed_tensor),
      summed("out.residual", summed_tensor);
  const Encoding encoding =
      out.encoding_for(in.input, {scheme, group_size, divisor, power_of_two, swizzled});
  check_floats(rms, in.input, in.input.rows());
  check_like(normed, in.input, Dtypes::kSame);
  in.check_sum(summed);
  check_writes({out.data, out.scale, out.block_scale, rms, normed, summed}, {in.residual},
               {in.input, in.weight, in.bias, out.given_scale});
  in.run(normed, summed, {{}, encoding}, reinterpret_cast<float*>(rms.data));
}

void ops::norm_backward(OptionalTensor grad_rows, OptionalTensor grad_copy,
                        OptionalTensor grad_weight, OptionalTensor grad_bias,
                        OptionalTensor grad_gate, Tensor grad, OptionalTensor grad_summed,
                        Tensor rows, OptionalTensor weight, OptionalTensor bias,
                        OptionalTensor gate, double eps, double weight_offset, int64_t flags) {
  const NormInputs in(rows, weight, bias, {}, {}, gate, eps, weight_offset, flags);
  NormBackwardArgs args{in.options};
  Layout layout(in.input);
  layout.read(in.input, args.rows);
  layout.read(in.weight, args.weight);
  layout.read(in.bias, args.bias);
  layout.read(in.gate, args.gate);

  const auto like = [](const View& view, const View& model, Dtypes allowed) {
    if (view && !model) refuse(view.name, "has no tensor to be the gradient of");
    check_like(view, model, allowed);
    return view;
  };
  layout.read(like({"grad", grad}, in.input, Dtypes::kAnyFloat), args.grad);
  layout.read(like({"grad_summed", grad_summed}, in.input, Dtypes::kSame), args.grad_summed);
  layout.write(like({"grad_rows", grad_rows}, in.input, Dtypes::kSame), args.grad_rows);
  layout.write(like({"grad_copy", grad_copy}, in.input, Dtypes::kAnyFloat), args.grad_copy);
  layout.write(like({"grad_gate", grad_gate}, in.gate, Dtypes::kSame), args.grad_gate);
  layout.write(like({"grad_weight", grad_weight}, in.weight, Dtypes::kSame), args.grad_weight);
  layout.write(like({"grad_bias", grad_bias}, in.bias, Dtypes::kSame), args.grad_bias);

  for (OptionalTensor* sums : {&grad_weight, &grad_bias}) {
    if (*sums && in.input.rows() == 0) torch::stable::zero_(**sums);
  }
  // torch's allocator hands freed memory only to later work on the same stream.
  std::vector<Tensor> borrowed;
  const Workspace workspace = [&](int64_t count) {
    borrowed.push_back(in.input.new_tensor(1, &count, count, aoti_torch_dtype_float32()));
    return static_cast<float*>(borrowed.back().data_ptr());
  };
  const auto launch = gate          ? gated_rmsnorm_backward
                      : in.centered ? layernorm_backward
                                    : rmsnorm_backward;
  layout.run([&](const Shape& shape, Stream stream) { launch(args, shape, workspace, stream); });
}

}  // namespace normkern
