#include "rmsnorm/rmsnorm.h"
#include "torch-ext/binding/norm.h"

namespace normkern {

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  QuantizingNormOperators<rmsnorm_quant, /*kHasRms=*/true>::add_to(library, "rmsnorm_quant");
}

}  // namespace normkern
