// The arithmetic of a modulation, which has the same bits in every kernel.
#pragma once

#include "common/engine/launch.cuh"
#include "modulation/modulation.h"

namespace normkern {

// T is the type of `x`, and `dtype` names it where T is Any.
template <class T, class Scale>
NORMKERN_DEVICE Values modulated(const Modulation& how, const Values& x, DType dtype, Values scale,
                                 const Values& addend) {
  // Adding a zero would change the sign of a negative one.
  if (how.offset != 0) {
    scale = scale + how.offset;
    if (how.stepwise) scale = round_to<Scale>(scale, how.scale.dtype);
  }
  Values y = x * scale;
  if (how.stepwise && how.scale.dtype != DType::kFloat32) y = round_to<T>(y, dtype);
  return how.addend ? y + addend : y;
}

}  // namespace normkern
