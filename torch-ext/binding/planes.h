// Turns checked tensors of one shape into planes of channels and pixels.
#pragma once

#include <initializer_list>

#include "common/planes.h"
#include "torch-ext/binding/view.h"

namespace normkern {

struct BoundPlanes {
  const View& view;
  Planes& planes;  // Filled in.
};

// Merges the other dimensions than `channel_dim` wherever every tensor allows that. Those that lie
// innermost in the first tensor become the pixels. There is no shape if too many remain.
//
// With `keeps_samples`, dimension 0 becomes `outer[0]`, and all the rest must be pixels.
std::optional<PlaneShape> find_planes(std::initializer_list<BoundPlanes> tensors,
                                      int64_t channel_dim, bool keeps_samples);

}  // namespace normkern
