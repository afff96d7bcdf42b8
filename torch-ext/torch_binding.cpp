// What belongs to no op family. Each family registers its own operators, in binding/.
#include "common/engine/device.h"
#include "torch-ext/binding/operator.h"
#include "torch-ext/binding/view.h"

namespace {

void impose_limits(normkern::Tensor, int64_t multiprocessors, int64_t cluster_blocks, bool sm_12x) {
  normkern::impose_limits(multiprocessors, cluster_blocks, sm_12x);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  normkern::implement<&impose_limits>(library, "impose_limits");
}

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
