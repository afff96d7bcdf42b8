// Registers the CUDA kernels, on torch's stable ABI. The Python package defines the schemas.
#include <torch/csrc/stable/library.h>

#include "common/engine/device.h"
#include "registration.h"
#include "torch-ext/binding/ops.h"

void normkern::ops::impose_limits(Tensor, int64_t multiprocessors, int64_t cluster_blocks) {
  normkern::impose_limits(multiprocessors, cluster_blocks);
}

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CUDA, library) {
  namespace ops = normkern::ops;
  library.impl("norm", TORCH_BOX(&ops::norm));
  library.impl("add_norm", TORCH_BOX(&ops::add_norm));
  library.impl("norm_out", TORCH_BOX(&ops::norm_out));
  library.impl("norm_quant", TORCH_BOX(&ops::norm_quant));
  library.impl("norm_backward", TORCH_BOX(&ops::norm_backward));
  library.impl("act_and_mul", TORCH_BOX(&ops::act_and_mul));
  library.impl("act_and_mul_out", TORCH_BOX(&ops::act_and_mul_out));
  library.impl("act_and_mul_quant", TORCH_BOX(&ops::act_and_mul_quant));
  library.impl("act_and_mul_backward", TORCH_BOX(&ops::act_and_mul_backward));
  library.impl("quantize", TORCH_BOX(&ops::quantize));
  library.impl("impose_limits", TORCH_BOX(&ops::impose_limits));
}

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
