#include "registration.h"
#include "torch-ext/binding/shared.h"

int answer();

static int64_t answer_op() { return answer(); }

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, library) {
  add_op(library, "answer", TORCH_BOX(&answer_op));
}
