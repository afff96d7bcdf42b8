// Rotary embedding: a pair (a, b) becomes (a * cos₁ - b * sin₁, b * cos₂ + a * sin₂).
#pragma once

#include "common/norm/args.h"

namespace normkern {

// The numbers are those of normkern/ops/rope/options.py.
enum class Pairing : int { kHalves, kAdjacent, kAdjacentToHalves };

// The fused kernels keep a whole row in one block, and this is the widest that all of them can.
constexpr int kMaxFusedRopeWidth = 8192;

struct RopeArgs {
  Table cos, sin;  // As wide as `rotary_width`, or half as wide.
  Pairing pairing = Pairing::kHalves;
  int head_width = 0;       // A row consists of one head or several.
  int rotary_width = 0;     // The columns of each head that turn. The rest are copied.
  bool stepwise = false;    // Both products are rounded to the input's type.
  bool contracted = false;  // The products with a are not rounded, even to fp32.
  bool transposed = false;  // The map that takes the result's gradient to the input's.
};

// `out` may be `input`, unless the pairing moves columns.
void rope(const RopeArgs&, const Operand& input, const Operand& out, const Shape&, Stream);

// The part of `rmsnorm_rope` that keeps its rows in registers. Returns false if it cannot.
bool rmsnorm_rope_in_lanes(const NormArgs&, const RopeArgs&, const Operand& out, const Shape&,
                           Stream);
void rmsnorm_rope(const NormArgs&, const RopeArgs&, const Operand& out, const Shape&, Stream);
void rmsnorm_rope_backward(const NormBackwardArgs&, const RopeArgs&, const Shape&, Stream);

}  // namespace normkern
