// LayerNorm's launchers. Each has a file of its own, so that they compile in parallel.
#pragma once

#include "common/norm/args.h"

namespace normkern {

void layernorm(const NormArgs&, const Destination&, const Shape&, Stream);
void layernorm_columns(const NormArgs&, const Columns&, Stream);
void layernorm_quant(const NormArgs&, const Destination&, const Shape&, Stream);

void layernorm_backward(const NormBackwardArgs&, const Shape&, Stream);

}  // namespace normkern
