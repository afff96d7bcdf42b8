// What the operators of the gated activations share. Their schemas are in normkern/ops/activation/.
#pragma once

#include <cmath>

#include "activation/activation.h"
#include "torch-ext/binding/checks.h"
#include "torch-ext/binding/layout.h"

namespace normkern {

#define NORMKERN_GATING \
  int64_t activation, int64_t position, double limit, double alpha, double up_offset
#define NORMKERN_GATED_INPUTS Tensor input, OptionalTensor up, NORMKERN_GATING

inline Gating checked_gating(NORMKERN_GATING) {
  if (activation < 0 || activation > static_cast<int>(Activation::kGeluTanh)) {
    refuse("activation", "is not one that normkern knows");
  }
  if (position < 0 || position > static_cast<int>(GatePosition::kEven)) {
    refuse("gate", "is not a position that normkern knows");
  }
  if (!(limit > 0)) refuse("limit", "must be positive");
  if (alpha != 1 && Activation(activation) != Activation::kSilu) {
    refuse("alpha", "applies to silu only");
  }
  return {Activation(activation), GatePosition(position) == GatePosition::kEven, float(limit),
          float(alpha), float(up_offset)};
}

// Two tensors, or the parts of one. Interleaved parts both stand for the whole tensor.
struct GateAndUp {
  View gate, up;

  GateAndUp(const View& first, const View& second, bool packed, GatePosition position)
      : gate(first), up(packed ? first : second) {
    if (!packed || position == GatePosition::kEven) return;
    gate = first.half(position == GatePosition::kSecond);
    up = first.half(position == GatePosition::kFirst);
  }
};

// A gated activation's inputs, checked. It points into the tensors, which must outlive it.
struct GatedInputs : GateAndUp {
  View rows;  // Has the shape of the result.
  Gating gating;

  GatedInputs(const Tensor& input, const OptionalTensor& second, NORMKERN_GATING)
      : GateAndUp({"input", input}, {"up", second}, !second, GatePosition(position)),
        rows(second ? gate : View("input", input).half(0)),
        gating(checked_gating(activation, position, limit, alpha, up_offset)) {
    if (second && position != 0) {
      refuse("gate", "applies to a packed input only; with up, the input is the gate");
    }
    if (!second && rows.rank > 0 && rows.sizes[rows.rank - 1] % 2 != 0) {
      refuse("input", "must have an even width without up");
    }
    check_rows(rows);
    check_like(up, gate, Dtypes::kSame);
  }

  void bind(Layout& layout, ActivationArgs& args) const {
    args.gating = gating;
    layout.read(gate, args.gate);
    layout.read(up, args.up);
  }

  template <class Launch>
  void run(Launch launch, const View& out, Destination to = {}) const {
    ActivationArgs args;
    Layout layout(rows);
    bind(layout, args);
    layout.write(out, to.plain);
    layout.run([&](const Shape& shape, Stream stream) { launch(args, to, shape, stream); });
  }
};

}  // namespace normkern
