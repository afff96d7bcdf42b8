#include "registration.h"
#include "torch-ext/binding/shared.h"

int question();

static int64_t question_op() { return question(); }

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, library) {
  add_op(library, "question", TORCH_BOX(&question_op));
}
