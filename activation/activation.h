// The gated activations: T(T(act(min(gate, limit))) * T(clip(up, limit) + up_offset)).
#pragma once

#include <cmath>

#include "common/destination.h"

namespace normkern {

// The numbers are those of normkern/ops/activation/options.py.
enum class Activation : int { kSilu, kGelu, kGeluTanh };
enum class GatePosition : int { kFirst, kSecond, kEven };

struct Gating {
  Activation activation = Activation::kSilu;
  // Both operands are then the whole packed row, with the gate in its even columns.
  bool interleaved = false;
  float limit = INFINITY;
  float alpha = 1.0f;  // Makes SiLU T(gate * T(sigmoid(T(alpha * gate)))).
  float up_offset = 0.0f;

  bool is_plain() const {
    return !interleaved && limit == INFINITY && alpha == 1 && up_offset == 0;
  }
};

struct ActivationArgs {
  Operand gate, up;
  Gating gating;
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
