#pragma once

#include "common/destination.h"

namespace normkern {

void quantize(const Operand& input, const Destination&, const Shape&, Stream);

}  // namespace normkern
