#include <torch/csrc/stable/library.h>

#include "common/answer.h"
#include "registration.h"

static int64_t answer_op() { return answer(); }

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, m) { m.def("answer() -> int"); }

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, m) {
  m.impl("answer", TORCH_BOX(&answer_op));
}

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
