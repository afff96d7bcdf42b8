#include "activation/activation.h"
#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/layout.h"
#include "torch-ext/binding/ops.h"
#include "torch-ext/binding/quantized.h"

namespace normkern {
namespace {

// Two tensors, or the halves of one.
struct GateAndUp {
  View gate, up;

  GateAndUp(const View& first, const View& second, bool halves) : gate(first), up(second) {
    if (!halves || !first) return;
    if (first.width % 2 != 0) refuse(first.name, "must have an even width without up");
    gate = first.half(0);
    up = first.half(1);
  }
};

GateAndUp checked_inputs(const Tensor& input, const OptionalTensor& up) {
  const GateAndUp in({"input", input}, {"up", up}, !up);
  check_rows(in.gate);
  check_like(in.up, in.gate, Dtypes::kSame);
  return in;
}

void run(const GateAndUp& in, int64_t activation, const View& out, Destination to = {}) {
  ActivationArgs args{{}, {}, static_cast<Activation>(activation)};
  Layout layout(in.gate);
  layout.read(in.gate, args.gate);
  layout.read(in.up, args.up);
  layout.write(out, to.plain);
  const auto launch = to.encoding ? act_and_mul_quant : act_and_mul;
  layout.run([&](const Shape& shape, Stream stream) { launch(args, to, shape, stream); });
}

}  // namespace

Tensor ops::act_and_mul(Tensor input, OptionalTensor up, int64_t activation) {
  const GateAndUp in = checked_inputs(input, up);
  const Tensor out = in.gate.new_like();
  run(in, activation, View("out", out));
  return out;
}

void ops::act_and_mul_out(Tensor out_tensor, Tensor input, OptionalTensor up, int64_t activation) {
  const GateAndUp in = checked_inputs(input, up);
  const View out("out", out_tensor);
  check_like(out, in.gate, Dtypes::kSame);
  check_writes({out}, {in.gate, in.up}, {});
  run(in, activation, out);
}

void ops::act_and_mul_quant(NORMKERN_BUFFERS, Tensor input, OptionalTensor up, int64_t activation,
                            NORMKERN_ENCODING) {
  const GateAndUp in = checked_inputs(input, up);
  const QuantizedBuffers out(data, scale, block_scale, given_scale);
  const Encoding encoding =
      out.encoding_for(in.gate, {scheme, group_size, divisor, power_of_two, swizzled});
  check_writes({out.data, out.scale, out.block_scale}, {}, {in.gate, in.up, out.given_scale});
  run(in, activation, View("out", std::nullopt), {{}, encoding});
}

void ops::act_and_mul_backward(OptionalTensor grad_input, OptionalTensor grad_up,
                               Tensor grad_tensor, Tensor input, OptionalTensor up,
                               int64_t activation) {
  const GateAndUp in = checked_inputs(input, up);
  const GateAndUp out({"grad_input", grad_input}, {"grad_up", grad_up}, !up);
  const View grad("grad", grad_tensor);
  for (const View* view : {&grad, &out.gate, &out.up}) check_like(*view, in.gate, Dtypes::kSame);

  ActivationBackwardArgs args{{{}, {}, static_cast<Activation>(activation)}};
  Layout layout(in.gate);
  layout.read(in.gate, args.forward.gate);
  layout.read(in.up, args.forward.up);
  layout.read(grad, args.grad);
  layout.write(out.gate, args.grad_gate);
  layout.write(out.up, args.grad_up);
  layout.run([&](const Shape& shape, Stream stream) {
    normkern::act_and_mul_backward(args, shape, stream);
  });
}

}  // namespace normkern
