#include "layernorm/layernorm.h"
#include "torch-ext/binding/norm.h"

namespace normkern {

constexpr NormLaunchers kLayerNorm{layernorm, layernorm_columns, layernorm_backward};

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  NormOperators<kLayerNorm>::add_to(library, "layernorm");
}

}  // namespace normkern
