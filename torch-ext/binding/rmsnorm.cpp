#include "rmsnorm/rmsnorm.h"
#include "torch-ext/binding/norm.h"

namespace normkern {

constexpr NormLaunchers kRmsNorm{rmsnorm, rmsnorm_columns, rmsnorm_backward, gated_rmsnorm,
                                 gated_rmsnorm_backward};

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  NormOperators<kRmsNorm>::add_to(library, "rmsnorm");
}

}  // namespace normkern
