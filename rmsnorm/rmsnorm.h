// RMSNorm's launchers. Each has a file of its own, so that they compile in parallel.
#pragma once

#include "common/norm/args.h"

namespace normkern {

void rmsnorm(const NormArgs&, const Destination&, const Shape&, Stream);
void rmsnorm_columns(const NormArgs&, const Columns&, Stream);
void rmsnorm_quant(const NormArgs&, const Destination&, const Shape&, Stream);
void gated_rmsnorm(const NormArgs&, const Destination&, const Shape&, Stream);

void rmsnorm_backward(const NormBackwardArgs&, const Shape&, Stream);
void gated_rmsnorm_backward(const NormBackwardArgs&, const Shape&, Stream);

}  // namespace normkern
