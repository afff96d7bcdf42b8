// Makes the library an empty Python module, so that a prebuilt variant's _ops.py can import it.
// Python's stable ABI fixes the two things declared here, which spares the build Python.h.
#include <cstddef>

struct PyModuleDef {
  std::ptrdiff_t references = 1;
  void* interpreter_fields[4] = {};
  const char* name = "normkern";
  const char* doc = nullptr;
  std::ptrdiff_t state_size = 0;
  void* methods_and_hooks[5] = {};
};

// Weak, because the interpreter provides it and the link allows no other undefined symbol.
extern "C" [[gnu::weak]] void* PyModuleDef_Init(PyModuleDef*);

#define PASTE(a, b) a##b
#define INIT_FUNCTION(module) PASTE(PyInit_, module)

extern "C" [[gnu::visibility("default")]] void* INIT_FUNCTION(TORCH_EXTENSION_NAME)() {
  static PyModuleDef definition;
  return PyModuleDef_Init(&definition);
}
