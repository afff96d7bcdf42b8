// Registers an operator's CUDA kernel. The Python package defines the schemas.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

#include "registration.h"

namespace normkern {

using Library = torch::stable::detail::StableLibrary;

// Every operator has two overloads: normkern/_dispatch/routing.py says why.
template <auto kFunction>
void implement(Library& library, const std::string& name) {
  library.impl(name.c_str(), TORCH_BOX(kFunction));
  library.impl((name + ".direct").c_str(), TORCH_BOX(kFunction));
}

}  // namespace normkern
