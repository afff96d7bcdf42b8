// The gated activations: T(T(act(gate)) * up).
#pragma once

#include "common/destination.h"

namespace normkern {

// The numbers are those of _options.py.
enum class Activation : int { kSilu, kGelu, kGeluTanh };

struct ActivationArgs {
  Operand gate, up;
  Activation activation = Activation::kSilu;
};

struct ActivationBackwardArgs {
  ActivationArgs forward;
  Operand grad;
  Operand grad_gate, grad_up;  // Each absent if it is not wanted.
};

void act_and_mul(const ActivationArgs&, const Destination&, const Shape&, Stream);
void act_and_mul_quant(const ActivationArgs&, const Destination&, const Shape&, Stream);
void act_and_mul_backward(const ActivationBackwardArgs&, const Shape&, Stream);

}  // namespace normkern
