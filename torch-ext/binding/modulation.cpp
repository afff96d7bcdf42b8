#include "modulation/modulation.h"

#include <tuple>

#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/norm.h"

namespace normkern {
namespace {

// A modulation's parameters, checked against the rows that it applies to.
struct Parameters {
  View scale, addend;
  Modulation how;

  static Parameters of_modulate(const View& input, const Tensor& scale, const OptionalTensor& shift,
                                double offset, bool stepwise) {
    const Parameters made{{"scale", scale}, {"shift", shift}, {{}, {}, float(offset), stepwise}};
    check_rows(input);
    check_parameter(made.scale, input);
    check_parameter(made.addend, input);
    return made;
  }

  static Parameters of_scaled_add(const View& input, const Tensor& residual, const Tensor& scale,
                                  bool stepwise) {
    const Parameters made{{"input_scale", scale}, {"residual", residual}, {{}, {}, 0, stepwise}};
    check_rows(input);
    check_like(made.addend, input, Dtypes::kSameOrFp32);
    check_parameter(made.scale, input);
    return made;
  }

  void bind(Layout& layout) {
    layout.read(scale, how.scale);
    layout.read(addend, how.addend);
  }

  void run(const View& input, const View& out) {
    Operand from, to;
    Layout layout(input);
    layout.read(input, from);
    bind(layout);
    layout.write(out, to);
    layout.run([&](const Shape& shape, Stream stream) { modulate(how, from, to, shape, stream); });
  }
};

#define NORMKERN_MODULATION Tensor scale, OptionalTensor shift, double offset, bool stepwise

Tensor modulate_new(Tensor input_tensor, NORMKERN_MODULATION) {
  const View input("input", input_tensor);
  Parameters parameters = Parameters::of_modulate(input, scale, shift, offset, stepwise);
  const Tensor out = input.new_like();
  parameters.run(input, {"out", out});
  return out;
}

void modulate_out(Tensor out_tensor, Tensor input_tensor, NORMKERN_MODULATION) {
  const View out("out", out_tensor), input("input", input_tensor);
  Parameters parameters = Parameters::of_modulate(input, scale, shift, offset, stepwise);
  check_like(out, input, Dtypes::kSame);
  check_writes({out}, {input}, {parameters.scale, parameters.addend});
  parameters.run(input, out);
}

Tensor scaled_add(Tensor input_tensor, Tensor residual, Tensor scale, bool stepwise) {
  const View input("input", input_tensor);
  Parameters parameters = Parameters::of_scaled_add(input, residual, scale, stepwise);
  const Tensor out = parameters.addend.new_like();
  parameters.run(input, {"out", out});
  return out;
}

void scaled_add_out(Tensor out_tensor, Tensor input_tensor, Tensor residual, Tensor scale,
                    bool stepwise) {
  const View out("out", out_tensor), input("input", input_tensor);
  Parameters parameters = Parameters::of_scaled_add(input, residual, scale, stepwise);
  check_like(out, parameters.addend, Dtypes::kSame);
  check_writes({out}, {input, parameters.addend}, {parameters.scale});
  parameters.run(input, out);
}

// The three results have the dtypes that are given, and are absent without one.
using OptionalDtype = std::optional<int64_t>;

std::tuple<OptionalTensor, OptionalTensor, OptionalTensor> backward(
    Tensor grad_tensor, OptionalTensor input_tensor, Tensor scale_tensor, double offset,
    int64_t stripes, OptionalDtype for_input, OptionalDtype for_scale, OptionalDtype for_addend) {
  const View grad("grad", grad_tensor), input("input", input_tensor), scale("scale", scale_tensor);
  check_rows(grad);
  check_like(input, grad, Dtypes::kAnyFloat);
  check_parameter(scale, grad);
  const bool dense = grad_tensor.is_contiguous() && (!input || input_tensor->is_contiguous());
  if (grad.rank != 3 || !dense) refuse(grad.name, "must be contiguous [samples, tokens, width]");
  const int64_t tokens = grad.sizes[1];
  if (stripes < 1 || stripes > tokens) refuse("stripes", "must be from 1 to the number of tokens");

  const auto allocate = [&](OptionalDtype code, int64_t rows) -> OptionalTensor {
    const int32_t dtypes[] = {aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                              aoti_torch_dtype_float32()};
    if (!code) return std::nullopt;
    return grad.new_tensor({grad.sizes[0], rows, grad.width}, dtypes[uint64_t(*code) % 3]);
  };
  const OptionalTensor of_input = allocate(for_input, tokens);
  const OptionalTensor scale_sums = allocate(for_scale, stripes);
  const OptionalTensor addend_sums = allocate(for_addend, stripes);

  // The layout sees the first token of each stripe, and the kernel steps on from there.
  int64_t sizes[] = {grad.sizes[0], stripes, grad.width};
  const auto first_tokens = [&](View view) {
    view.sizes = sizes;
    return view;
  };
  ModulationBackwardArgs args{{{}, {}, float(offset)}, {}, {}, tokens, stripes};
  Layout layout(first_tokens(grad));
  layout.read(scale, args.modulation.scale);
  layout.read(first_tokens(grad), args.grad);
  layout.read(first_tokens(input), args.input);
  layout.write(first_tokens({"grad_input", of_input}), args.grad_input);
  layout.write({"scale_sums", scale_sums}, args.scale_sums);
  layout.write({"addend_sums", addend_sums}, args.addend_sums);
  layout.run([&](const Shape& shape, Stream stream) { modulate_backward(args, shape, stream); });
  return {of_input, scale_sums, addend_sums};
}

std::tuple<Tensor, OptionalTensor> norm_and_modulate(NORMKERN_NORM_INPUTS, OptionalTensor residual,
                                                     OptionalTensor input_scale,
                                                     NORMKERN_NORM_OPTIONS, bool centered,
                                                     NORMKERN_MODULATION) {
  const NormInputs norm(input, weight, bias, residual, input_scale, {}, eps, weight_offset, flags);
  norm.check_fused();
  Parameters parameters = Parameters::of_modulate(norm.input, scale, shift, offset, stepwise);
  const Tensor out = norm.input.new_like();
  const OptionalTensor summed = norm.residual.new_like_if(true);

  NormArgs args;
  Operand to;
  Layout layout(norm.input);
  norm.bind(layout, args);
  parameters.bind(layout);
  layout.write({"out", out}, to);
  layout.write({"residual", summed}, args.summed);
  layout.run([&](const Shape& shape, Stream stream) {
    modulated_norm(args, centered, parameters.how, to, shape, stream);
  });
  return {out, summed};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  implement<&modulate_new>(library, "modulate");
  implement<&modulate_out>(library, "modulate_out");
  implement<&scaled_add>(library, "scaled_add");
  implement<&scaled_add_out>(library, "scaled_add_out");
  implement<&backward>(library, "modulation_backward");
  implement<&norm_and_modulate>(library, "modulated_norm");
}

}  // namespace normkern
