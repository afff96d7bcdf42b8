// The arguments of a norm, forward and backward.
#pragma once

#include "common/destination.h"
#include "common/planes.h"

namespace normkern {

struct NormOptions {
  float eps = 0.0f;
  // An absent weight reads as zero, so it comes with an offset of one.
  float weight_offset = 1.0f;
  bool has_offset = true;
  bool stepwise = false;
  bool sigmoid_gate = false;  // SiLU otherwise.
  bool gate_first = false;
};

// Every operand but `input` may be absent. The commonest come first, to share a cache line.
struct NormArgs {
  NormOptions options;
  Operand input, weight, bias;
  Operand residual, summed, input_scale;
  Operand gate;
  float* rms = nullptr;  // One for each row.
};

// Rows that lie across memory: the input has dense pixels, and `out` those or dense channels.
struct Columns {
  PlaneShape shape;
  Planes input, out;
};

struct NormBackwardArgs {
  NormOptions options;
  Operand rows;  // What was normalised: the input, or its sum with the residual.
  Operand grad, weight, bias, gate, grad_summed;

  // The results, each absent if it is not wanted.
  Operand grad_rows, grad_gate;
  Operand grad_copy;               // `grad_rows` again, in another dtype.
  Operand grad_weight, grad_bias;  // Summed over all rows.
};

}  // namespace normkern
