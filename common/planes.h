// Tensors as the kernels see them when a norm runs over channels, which need not be dense.
#pragma once

#include "common/operand.h"

namespace normkern {

// What all operands of one call have in common. A plane is all channels of a run of pixels.
struct PlaneShape {
  int channels = 0;
  int64_t pixels = 1;
  int64_t outer[2] = {1, 1};  // The dimensions that count planes, the inner one first.
};

// One tensor. Its strides count elements, and are zero along a dimension of one.
struct Planes {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t channel_stride = 0, pixel_stride = 0, outer_strides[2] = {};

  bool has_dense_pixels() const { return pixel_stride == 1; }

  // Whether the dense dimension consists of whole chunks, on 16-byte boundaries.
  bool has_vectors(bool of_pixels, const PlaneShape& shape) const {
    const int64_t length = of_pixels ? shape.pixels : shape.channels;
    const int64_t across = of_pixels ? channel_stride : pixel_stride;
    return reinterpret_cast<uintptr_t>(data) % 16 == 0 &&
           (length | across | outer_strides[0] | outer_strides[1]) % 8 == 0;
  }

  template <class T>
  NORMKERN_ANYWHERE T* at(int64_t inner, int64_t outer, int channel, int64_t pixel) const {
    return reinterpret_cast<T*>(data) + inner * outer_strides[0] + outer * outer_strides[1] +
           channel * channel_stride + pixel * pixel_stride;
  }
};

// The most channels that a block can hold of eight pixels.
constexpr int kMaxColumnChannels = 4096;

}  // namespace normkern
