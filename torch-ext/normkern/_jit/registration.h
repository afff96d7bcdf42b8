// Stands in for the header that kernel-builder generates, which needs Python.h.
#pragma once

#include <torch/csrc/stable/library.h>

// Only a prebuilt binary is a Python module, and the script that builds one sees to that.
#define REGISTER_EXTENSION(ns)

#ifdef TORCH_EXTENSION_NAME

// A prebuilt binary has its op namespace compiled in, and registers its kernels as it loads.
// torch's macro pastes its arguments, so the name must be expanded first.
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(ns, key, library) \
  STABLE_TORCH_LIBRARY_IMPL(ns, key, library)

#else

#include <exception>
#include <set>
#include <string>

// A cached library serves every version of the Python code, and each version has its own op
// namespace. So the block becomes a function, which the loader calls with the namespace.
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(ns, key, library)                                    \
  static void register_kernels(torch::stable::detail::StableLibrary&);                        \
  extern "C" [[gnu::visibility("default")]] const char* normkern_register(const char* name) { \
    return register_once(name, #key, register_kernels);                                       \
  }                                                                                           \
  static void register_kernels(torch::stable::detail::StableLibrary& library)

// Returns null, or an error message: an exception cannot pass through ctypes. The caller holds
// Python's global lock.
static inline const char* register_once(const char* op_namespace, const char* dispatch_key,
                                        void (*add)(torch::stable::detail::StableLibrary&)) {
  using torch::stable::detail::StableLibrary;
  static std::set<std::string> registered;  // Identical copies of the package share a namespace.
  static std::string error;
  if (registered.count(op_namespace)) return nullptr;
  try {
    // Never deleted, because that would take the kernels out of the dispatcher again.
    add(*new StableLibrary(StableLibrary::Kind::IMPL, op_namespace, dispatch_key, __FILE__,
                           __LINE__));
    registered.insert(op_namespace);
    return nullptr;
  } catch (const std::exception& exception) {
    error = exception.what();
    return error.c_str();
  }
}

#endif
