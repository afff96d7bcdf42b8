// The buffers of a quantising operator.
#pragma once

#include "common/destination.h"
#include "torch-ext/binding/view.h"

namespace normkern {

struct FormatOptions {
  int64_t scheme;
  int64_t group_size;
  double divisor;
  bool power_of_two;
  bool swizzled;
};

struct QuantizedBuffers {
  View data, scale, block_scale, given_scale;

  QuantizedBuffers(const Tensor& data, const OptionalTensor& scale,
                   const OptionalTensor& block_scale, const OptionalTensor& given_scale)
      : data("out.data", data),
        scale("out.scale", scale),
        block_scale("out.block_scale", block_scale),
        given_scale("scale", given_scale) {}

  // Python has checked the buffers against the format. This checks that a kernel stays inside them.
  Encoding encoding_for(const View& input, const FormatOptions& format) const;
};

}  // namespace normkern
