// Stands in for the header that kernel-builder generates, which needs Python.h.
#pragma once

// torch's macros paste their namespace argument, so TORCH_EXTENSION_NAME must be expanded first.
#define STABLE_TORCH_LIBRARY_EXPAND(ns, m) STABLE_TORCH_LIBRARY(ns, m)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(ns, key, m) STABLE_TORCH_LIBRARY_IMPL(ns, key, m)

// The library is opened by torch.ops.load_library, not imported, so it needs no Python module.
#define REGISTER_EXTENSION(ns)
