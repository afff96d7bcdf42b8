#include "linear/kernels.cuh"
#include "linear/tiled_layer.cuh"

namespace normkern {

void multiply_in_tiles_fp16(const Product& product, const Launcher& launcher) {
  multiply_in_tiles<Half>(product, launcher);
}

}  // namespace normkern
