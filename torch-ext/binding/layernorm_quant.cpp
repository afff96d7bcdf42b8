#include "layernorm/layernorm.h"
#include "torch-ext/binding/norm.h"

namespace normkern {

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  QuantizingNormOperators<layernorm_quant, /*kHasRms=*/false>::add_to(library, "layernorm_quant");
}

}  // namespace normkern
