#include <tuple>

#include "torch-ext/binding/gating.h"
#include "torch-ext/binding/operator.h"

namespace normkern {
namespace {

Tensor activate(NORMKERN_GATED_INPUTS) {
  const GatedInputs in(input, up, activation, position, limit, alpha, up_offset);
  const Tensor out = in.rows.new_like();
  in.run(act_and_mul, {"out", out});
  return out;
}

void activate_out(Tensor out_tensor, NORMKERN_GATED_INPUTS) {
  const GatedInputs in(input, up, activation, position, limit, alpha, up_offset);
  const View out("out", out_tensor);
  check_like(out, in.rows, Dtypes::kSame);
  check_writes({out}, {in.gate, in.up}, {});
  in.run(act_and_mul, out);
}

std::tuple<OptionalTensor, OptionalTensor> backward(Tensor grad_tensor, NORMKERN_GATED_INPUTS,
                                                    bool for_input, bool for_up) {
  const GatedInputs in(input, up, activation, position, limit, alpha, up_offset);
  const View grad("grad", grad_tensor);
  check_like(grad, in.rows, Dtypes::kSame);
  const OptionalTensor of_input = View("input", input).new_like_if(for_input);
  const OptionalTensor of_up = View("up", up).new_like_if(for_up);
  const GateAndUp out({"grad_input", of_input}, {"grad_up", of_up}, !up, GatePosition(position));

  ActivationBackwardArgs args;
  Layout layout(in.rows);
  in.bind(layout, args.forward);
  layout.read(grad, args.grad);
  layout.write(out.gate, args.grad_gate);
  layout.write(out.up, args.grad_up);
  layout.run([&](const Shape& shape, Stream stream) { act_and_mul_backward(args, shape, stream); });
  return {of_input, of_up};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  implement<&activate>(library, "act_and_mul");
  implement<&activate_out>(library, "act_and_mul_out");
  implement<&backward>(library, "act_and_mul_backward");
}

}  // namespace normkern
