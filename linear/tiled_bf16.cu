#include "linear/kernels.cuh"
#include "linear/tiled_layer.cuh"

namespace normkern {

void multiply_in_tiles_bf16(const Product& product, const Launcher& launcher) {
  multiply_in_tiles<BFloat>(product, launcher);
}

}  // namespace normkern
