#include "linear/kernels.cuh"

namespace normkern {

void multiply_fp16(const Product& product, const ProductPlan& plan, const Launcher& launcher) {
  with_format(product.first_weight(), [&](auto format) {
    launch_aligned<decltype(format), Fp16Columns>(product, plan, launcher);
  });
}

}  // namespace normkern
