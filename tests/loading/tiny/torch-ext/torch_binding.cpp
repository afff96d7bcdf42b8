#include "common/limit.h"
#include "registration.h"
#include "torch-ext/binding/shared.h"

void add_op(torch::stable::detail::StableLibrary& library, const char* name,
            void (*boxed)(StableIValue*, uint64_t, uint64_t)) {
  library.impl(name, boxed);
}

static void impose_limit_op(int64_t value) { impose_limit(value); }

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, library) {
  add_op(library, "impose_limit", TORCH_BOX(&impose_limit_op));
}

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
