// The format and the buffers of a quantising operator.
#pragma once

#include <tuple>

#include "common/destination.h"
#include "torch-ext/binding/view.h"

namespace normkern {

// The arguments that a quantising operator starts with if it fills buffers, and always ends with.
#define NORMKERN_BUFFERS Tensor data, OptionalTensor scale, OptionalTensor block_scale
#define NORMKERN_FORMAT OptionalTensor given_scale, int64_t encoding, double divisor

using QuantizedTensors = std::tuple<Tensor, OptionalTensor, OptionalTensor>;

struct QuantizedBuffers {
  View data, scale, block_scale;

  QuantizedBuffers(const Tensor& data, const OptionalTensor& scale,
                   const OptionalTensor& block_scale)
      : data("out.data", data),
        scale("out.scale", scale),
        block_scale("out.block_scale", block_scale) {}
};

// As normkern/_codes/encoding.py packs it. `rows` below has the shape that is quantised.
class Format {
 public:
  Format(const OptionalTensor& given_scale, int64_t encoding, double divisor);

  // What the bits say, without any buffer.
  static Encoding unpack(int64_t encoding);

  QuantizedTensors allocate(const View& rows) const;

  // Python has checked a caller's buffers. This makes sure that a kernel stays inside them.
  void check(const View& rows, const QuantizedBuffers& out) const;

  Encoding encoding_for(const View& rows, const QuantizedBuffers& out) const;

  View given_scale;

 private:
  void check_rows(const View& rows) const;
  int64_t data_rows(const View& rows) const;
  bool has_blocks() const { return options_.scheme >= Scheme::kNvfp4; }
  bool has_scale() const {
    return options_.scales_by_row() || options_.scheme == Scheme::kFp8Groups;
  }

  Encoding options_;
  bool column_major_;
  int64_t pad_rows_to_;
};

}  // namespace normkern
