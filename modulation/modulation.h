// `x * (scale + offset) + addend`: a diffusion block's modulation, and its gated residual add.
#pragma once

#include "common/norm/args.h"

namespace normkern {

struct Modulation {
  Operand scale, addend;  // The addend may be absent.
  float offset = 0.0f;
  bool stepwise = false;  // Each step is rounded to the type that eager PyTorch would give it.
};

// A row here stands for a stripe of one sample's tokens: its own, and every `stripes`th after it.
struct ModulationBackwardArgs {
  Modulation modulation;
  Operand grad, input;  // Contiguous. Only the scale's gradient reads the input.
  int64_t tokens = 0, stripes = 0;

  // The results, each absent if it is not wanted. The last two have one row for each stripe.
  Operand grad_input, scale_sums, addend_sums;
};

void modulate(const Modulation&, const Operand& input, const Operand& out, const Shape&, Stream);
void modulate_backward(const ModulationBackwardArgs&, const Shape&, Stream);

// Modulates a norm's result, which is rounded to the input's type first.
void modulated_norm(const NormArgs&, bool centered, const Modulation&, const Operand& out,
                    const Shape&, Stream);

}  // namespace normkern
